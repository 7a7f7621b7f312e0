// The main loop of the transposed matmul. A lane belongs to a column, so decoded rows serve as they are.
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/row_kernels.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

constexpr int vectors = lanes == 16 ? 4 : 2;  // whose sums fill three quarters of the registers
constexpr int slots = TransposedPanel::slot_step;

GATEFUSE_INLINE void multiply_tile(TransposedPanel& panel, int rows, int slot, int column) {
  Floats sums[slots][vectors] = {};
#pragma GCC unroll 2
  for (int row = 0; row < rows; ++row) {
    Floats weights[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) weights[v] = load<Floats>(panel.weights[row] + column + v * lanes);
#pragma GCC unroll 6
    for (int s = 0; s < slots; ++s) {
      const Floats input = broadcast(panel.inputs[slot + s][row]);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[s][v] = multiply_add(weights[v], input, sums[s][v]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < slots * vectors; ++i) {
    float* total = panel.sums[slot + i / vectors] + column + i % vectors * lanes;
    save(load<Floats>(total) + sums[i / vectors][i % vectors], total);
  }
}

}  // namespace

// A strip of the weights stays in the first cache while all slots pass.
void multiply_transposed(TransposedPanel& panel, int slot_count, int rows, int columns) {
  for (int column = 0; column < columns; column += vectors * lanes) {
    for (int slot = 0; slot < slot_count; slot += slots) multiply_tile(panel, rows, slot, column);
  }
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
