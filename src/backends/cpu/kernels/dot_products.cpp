// The unit for fast precision on a CPU with dot products of bytes.
#include "backends/cpu/kernels/dot_one_token.h"
#include "backends/cpu/kernels/peak.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

template <class Format>
const Matmul* matmul_of() {
  if constexpr (Format::quantized) return &dot_matmul<Format>;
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
