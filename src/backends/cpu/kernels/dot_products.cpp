// The unit for fast precision on a CPU with dot products of bytes.
#include "backends/cpu/kernels/dot_one_token.h"
#include "backends/cpu/kernels/peak.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

template <class Format>
void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
  // Beside looking entries up, a trip through the tile costs little.
  if constexpr (!formats::has_codebook<Format>) {
    if (tokens == 1) return multiply_one_token<Format>(panel, inputs[0], sums);
  }
  multiply_in_passes<DotLoopOf<Format>>(panel, inputs, tokens, sums);
}

template <class Format>
const Matmul* matmul_of() {
  if constexpr (Format::quantized) {
    using Loop = DotLoopOf<Format>;
    static constexpr Matmul matmul{"int8 panels", &Loop::template encoding<Format::zero>, multiply<Format>};
    return &matmul;
  }
  return nullptr;
}

const Matmul* find_matmul(Type type) {
#define GATEFUSE_MATCH_MATMUL(Format) \
  if (type == formats::Format::type) return matmul_of<formats::Format>();
  GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_MATCH_MATMUL)
  return nullptr;
}

int64_t multiply_in_registers(int rounds) {
  return repeat_step(rounds,
                     [](Words sums, Words codes, Words inputs) { return add_products(sums, codes, inputs); });
}

}  // namespace

extern const MatmulUnit fast_unit{find_matmul, multiply_in_registers};

}  // namespace gatefuse::cpu::GATEFUSE_SET
