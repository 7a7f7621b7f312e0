// Fast precision on AVX2, which sums products of bytes into 16 bits. How long they fit there depends on the
// format, and so this kernel, unlike the others, is compiled for each one.
#pragma once

#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/kernels/short_sums/loop.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Loop>
struct PanelMatmul {
  using Tile = typename Loop::Tile;
  static constexpr int most_tokens = 4;  // whose partial sums fit the registers

  static constexpr int stretch_bytes = Tile::stretch_tiles * Tile::row_bytes;  // of one row
  using Ahead = UpcomingStretch<Tile::stretch_tiles, Tile::row_bytes>;

  struct Stretch {
    Tile tiles[Tile::stretch_tiles];
    int64_t first;
    int count;
    Ahead ahead;

    GATEFUSE_INLINE int size() const { return Tile::stretch_tiles == 1 ? 1 : count; }
    GATEFUSE_INLINE typename Tile::Share share(int tile, int half) const {
      return ahead.template part<2 * Tile::stretch_tiles>(half * Tile::stretch_tiles + tile);
    }
  };

  // Each pass is a function of its own, and so has all the registers.
  template <int tokens>
  __attribute__((noinline)) static void pass(const Stretch& stretch, const std::byte* const* inputs,
                                             Floats* __restrict sums) {
    for (int i = 0; i < stretch.size(); ++i) {
      Loop::template multiply<tokens>(stretch.tiles[i], stretch.first + i, inputs, stretch.share(i, 1), sums);
    }
  }

  template <int tokens>
  __attribute__((noinline)) static void direct_pass(const uint8_t* const* rows, int vector,
                                                    const Stretch& stretch, const std::byte* const* inputs,
                                                    Floats* __restrict sums) {
    for (int i = 0; i < stretch.size(); ++i) {
      const int64_t block = stretch.first + i;
      Loop::template multiply_directly<tokens>({rows + vector * lanes, block * Tile::row_bytes}, block,
                                               inputs, stretch.share(i, vector), sums + vector);
    }
  }

  GATEFUSE_INLINE static void multiply_stretch(const uint8_t* const* rows, Stretch& stretch,
                                               const std::byte* const* inputs, int tokens, Floats* sums) {
    if constexpr (Loop::most_direct_tokens > 0) {
      if (tokens <= Loop::most_direct_tokens) {
        return with_constant<Loop::most_direct_tokens>(tokens, [&]<int count>(Count<count>) {
          for (int vector = 0; vector < panel_vectors; ++vector)
            direct_pass<count>(rows, vector, stretch, inputs, sums);
        });
      }
    }
    for (int i = 0; i < stretch.size(); ++i) {
      Tile::unpack(rows, stretch.first + i, stretch.share(i, 0), &stretch.tiles[i]);
    }
    for_passes<most_tokens>(tokens, [&]<int count>(int token, Count<count>) {
      pass<count>(stretch, inputs + token, sums + token * panel_vectors);
      stretch.ahead = {};
    });
  }

  static void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
    const PanelRows rows(panel);
    memset(sums, 0, sizeof(float) * panel_rows * tokens);
    const int64_t blocks = divide_up(panel.columns, Tile::values);
    const int64_t stretches = divide_up(blocks, Tile::stretch_tiles);
    Stretch stretch;
    for (int64_t index = 0; index < stretches; ++index) {
      stretch.first = index * Tile::stretch_tiles;
      stretch.count = static_cast<int>(lesser<int64_t>(Tile::stretch_tiles, blocks - stretch.first));
      stretch.ahead = look_ahead<Ahead>(panel, index, stretches, stretch_bytes);
      // The shares of tiles beyond the end of the rows.
      for (int i = stretch.count; i < Tile::stretch_tiles; ++i) {
        stretch.share(i, 0).prefetch();
        stretch.share(i, 1).prefetch();
      }
      multiply_stretch(rows.starts, stretch, inputs, tokens, reinterpret_cast<Floats*>(sums));
    }
  }

  static constexpr Matmul kernel{Loop::name, Loop::encoding, multiply};
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
