// The main loop in f32, for exact precision and for float weights. Each group of 16 columns is summed by
// itself, and so is each stretch, which keeps rounding errors small and chains of dependent instructions
// short.
#pragma once

#include "backends/cpu/kernels/panel.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class AnyTile>
struct FloatLoop {
  using Tile = AnyTile;

  template <int tokens>
  __attribute__((noinline)) static void pass(Stretch<Tile>& stretch, const std::byte* const* inputs,
                                             Floats* __restrict sums) {
    const Tile& tile = stretch.tile;
    Floats totals[tokens * panel_vectors] = {};
#pragma GCC unroll 1
    for (int index = 0; index < stretch.count / formats::group_values; ++index) {
      stretch.pacer.advance(formats::group_values * tokens);
      const int64_t first = stretch.first + index * int64_t{formats::group_values};
      const typename Tile::Group groups[panel_vectors] = {tile.group(index, 0), tile.group(index, 1)};
      Floats partial[tokens * panel_vectors] = {};
#pragma GCC unroll 16
      for (int column = 0; column < formats::group_values; ++column) {
        const Floats weights[panel_vectors] = {groups[0](column), groups[1](column)};
#pragma GCC unroll 16
        for (int i = 0; i < tokens * panel_vectors; ++i) {
          const float input = reinterpret_cast<const float*>(inputs[i / panel_vectors])[first + column];
          partial[i] = multiply_add(weights[i % panel_vectors], broadcast(input), partial[i]);
          pin(partial[i]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < tokens * panel_vectors; ++i) totals[i] += partial[i];
    }
    for (int i = 0; i < tokens * panel_vectors; ++i) sums[i] += totals[i];
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
