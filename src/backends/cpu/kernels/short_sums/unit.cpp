// The table of this folder's kernels.
#include "backends/cpu/kernels/peak.h"
#include "backends/cpu/kernels/short_sums/long_sums.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {

#define GATEFUSE_DECLARE_MATMUL(Format) extern const Matmul matmul_##Format;
GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_DECLARE_MATMUL)

namespace {

// A codebook's products hardly fit shorts, and float scales are no multipliers. Neither has a unit of its
// own.
template <class Format>
constexpr bool takes_long_sums() {
  if constexpr (Format::quantized) return formats::has_codebook<Format> || Format::float_scales;
  return false;
}

template <class Format>
const Matmul* long_sums_of() {
  if constexpr (takes_long_sums<Format>()) {
    static_assert(Format::largest_code <= 127);
    return &dot_matmul<Format>;
  }
  return nullptr;
}

const Matmul* find_matmul(Type type) {
#define GATEFUSE_MATCH_MATMUL(Format)                                          \
  if constexpr (takes_long_sums<formats::Format>()) {                          \
    if (type == formats::Format::type) return long_sums_of<formats::Format>(); \
  } else if constexpr (formats::Format::quantized) {                           \
    if (type == formats::Format::type) return &matmul_##Format;                \
  }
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
