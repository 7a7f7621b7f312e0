// The table of this folder's kernels.
#include "backends/cpu/kernels/peak.h"
#include "backends/cpu/kernels/short_sums/codebook_loop.h"
#include "backends/cpu/kernels/short_sums/long_sums.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {

#define GATEFUSE_DECLARE_MATMUL(Format) extern const Matmul matmul_##Format;
GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_DECLARE_MATMUL)

namespace {

// Formats with a codebook or with float scales share their main loops. CMake compiles `own` for each other
// one.
template <class Format, const Matmul* own>
const Matmul* matmul_of() {
  if constexpr (!Format::quantized) {
    return nullptr;
  } else if constexpr (formats::has_codebook<Format>) {
    static_assert(Format::largest_code <= lesser(2 * Format::zero, 127));
    return &codebook_matmul<Format>;
  } else if constexpr (Format::float_scales) {
    static_assert(Format::largest_code <= 127);
    return &dot_matmul<Format>;
  } else {
    return own;
  }
}

const Matmul* find_matmul(Type type) {
#define GATEFUSE_MATCH_MATMUL(Format) \
  if (type == formats::Format::type) return matmul_of<formats::Format, &matmul_##Format>();
  GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_MATCH_MATMUL)
  return nullptr;
}

int64_t multiply_in_registers(int rounds) {
  return repeat_step(rounds, [](Words sums, Words codes, Words inputs) {
    return add_shorts(sums, multiply_bytes(codes, inputs));
  });
}

}  // namespace

extern const MatmulUnit fast_unit{find_matmul, multiply_in_registers};

}  // namespace gatefuse::cpu::GATEFUSE_SET
