// The table of this folder's kernels.
#include "backends/cpu/kernels/peak.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {

#define GATEFUSE_DECLARE_MATMUL(Format) extern const Matmul matmul_##Format;
GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_DECLARE_MATMUL)

namespace {

const Matmul* find_matmul(Type type) {
#define GATEFUSE_MATCH_MATMUL(Format)                           \
  if constexpr (formats::Format::quantized) {                   \
    if (type == formats::Format::type) return &matmul_##Format; \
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
