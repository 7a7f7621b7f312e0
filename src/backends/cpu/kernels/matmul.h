// The one matmul kernel: unpacks a few tiles of a panel into the first-level cache, passes all tokens over
// them, a few at a time, and moves on along the rows. One token or many, each gets the same arithmetic.
#pragma once

#include "backends/cpu/kernels/float_loop.h"
#include "backends/cpu/kernels/integer_loop.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Loop>
struct PanelMatmul {
  using Tile = typename Loop::Tile;
  static constexpr int most_tokens = 4;  // whose partial sums fit the registers

  struct Tiles {
    Tile tiles[Tile::tiles_at_once];
    int64_t first;
    int count;
    uintptr_t upcoming_panel;

    GATEFUSE_INLINE HalfTile<Tile::row_bytes> upcoming(int index, int half) const {
      return Upcoming<panel_rows * Tile::row_bytes>{upcoming_panel +
                                                    (first + index) * panel_rows * Tile::row_bytes}
          .template part<2>(half);
    }
  };

  template <int tokens>
  __attribute__((noinline)) static void pass(const Tiles& unpacked, const std::byte* const* inputs,
                                             Floats* __restrict sums) {
    for (int i = 0; i < (Tile::tiles_at_once == 1 ? 1 : unpacked.count); ++i) {
      Loop::template multiply<tokens>(unpacked.tiles[i], unpacked.first + i, inputs, unpacked.upcoming(i, 1),
                                      sums);
    }
  }

  template <int most = most_tokens>
  GATEFUSE_INLINE static void pass_of(int tokens, const Tiles& unpacked, const std::byte* const* inputs,
                                      Floats* sums) {
    if (tokens == most) return pass<most>(unpacked, inputs, sums);
    if constexpr (most > 1) pass_of<most - 1>(tokens, unpacked, inputs, sums);
  }

  static void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
    // Lanes without a row repeat the last one.
    const uint8_t* rows[panel_rows];
    for (int row = 0; row < panel_rows; ++row) {
      rows[row] = reinterpret_cast<const uint8_t*>(panel.data) + lesser(row, panel.rows - 1) * panel.stride;
    }
    memset(sums, 0, sizeof(float) * panel_rows * tokens);
    const int64_t blocks = divide_up(panel.columns, Tile::values);
    Tiles unpacked;
    unpacked.upcoming_panel = reinterpret_cast<uintptr_t>(panel.upcoming);
    for (unpacked.first = 0; unpacked.first < blocks; unpacked.first += Tile::tiles_at_once) {
      unpacked.count = static_cast<int>(lesser<int64_t>(Tile::tiles_at_once, blocks - unpacked.first));
      for (int i = 0; i < unpacked.count; ++i) {
        Tile::unpack(rows, unpacked.first + i, panel.columns, unpacked.upcoming(i, 0), &unpacked.tiles[i]);
      }
      for (int64_t token = 0; token < tokens;) {
        // A pass of one token is the least efficient, so none is left over.
        const auto left = static_cast<int>(tokens - token);
        const int count = left == most_tokens + 1 ? most_tokens - 1 : lesser(left, most_tokens);
        pass_of(count, unpacked, inputs + token, reinterpret_cast<Floats*>(sums) + token * panel_vectors);
        token += count;
      }
    }
  }

  static constexpr Matmul kernel{Loop::name, Loop::encoding, multiply};
};

template <class Format>
consteval FormatKernels kernels_of() {
  if constexpr (Format::quantized) {
    return {decode<Format>, PanelMatmul<IntegerLoop<Format>>::kernel,
            PanelMatmul<FloatLoop<CodeTile<Format>>>::kernel};
  } else {
    const Matmul kernel = PanelMatmul<FloatLoop<FloatTile<Format>>>::kernel;
    return {decode<Format>, kernel, kernel};
  }
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
