// The one matmul kernel: unpacks a stretch of a panel into the first-level cache, passes all tokens over
// them, a few at a time, and moves on along the rows. One token or many, each gets the same arithmetic.
#pragma once

#include "backends/cpu/kernels/float_loop.h"
#include "backends/cpu/kernels/integer_loop.h"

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

  // What to prefetch during a stretch. Short rows that adjoin are one run of memory, best read in order, a
  // panel ahead. Otherwise each row is a run of its own, which goes on in the upcoming panel.
  GATEFUSE_INLINE static Ahead look_ahead(const Panel& panel, int64_t index, int64_t stretches) {
    constexpr int longest_short_row = 2048;
    constexpr int bytes_ahead = 400;
    const auto at = [](Rows rows, int64_t offset, int64_t stride) {
      return Ahead{reinterpret_cast<uintptr_t>(rows.data) + offset, static_cast<uintptr_t>(stride)};
    };
    const int64_t stride = panel.rows.stride;
    if (stride == panel.upcoming.stride && stride > 0 &&
        stride <= lesser<int64_t>(stretches * stretch_bytes, longest_short_row)) {
      return at(panel.upcoming, index * panel_rows * stretch_bytes, stretch_bytes);
    }
    const int64_t target = index + lesser<int64_t>(divide_up(bytes_ahead, stretch_bytes), stretches);
    return target < stretches
               ? at(panel.rows, target * stretch_bytes, stride)
               : at(panel.upcoming, (target - stretches) * stretch_bytes, panel.upcoming.stride);
  }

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

  // Calls body(Count<count>{}), for a count from 1 to `most`.
  template <int value>
  struct Count {};
  template <int most, class Body>
  GATEFUSE_INLINE static void with_constant(int count, const Body& body) {
    if (count == most) return body(Count<most>{});
    if constexpr (most > 1) with_constant<most - 1>(count, body);
  }

  GATEFUSE_INLINE static void multiply_stretch(const uint8_t* const* rows, int64_t columns, Stretch& stretch,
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
      Tile::unpack(rows, stretch.first + i, columns, stretch.share(i, 0), &stretch.tiles[i]);
    }
    for (int token = 0; token < tokens;) {
      // A pass of one token is the least efficient, so none is left over.
      const int left = tokens - token;
      const int size = left == most_tokens + 1 ? most_tokens - 1 : lesser(left, most_tokens);
      with_constant<most_tokens>(size, [&]<int count>(Count<count>) {
        pass<count>(stretch, inputs + token, sums + token * panel_vectors);
      });
      stretch.ahead = {};
      token += size;
    }
  }

  static void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
    // Lanes without a row repeat the last one.
    const uint8_t* rows[panel_rows];
    for (int row = 0; row < panel_rows; ++row) {
      rows[row] = reinterpret_cast<const uint8_t*>(panel.rows.data) +
                  lesser(row, panel.row_count - 1) * panel.rows.stride;
    }
    memset(sums, 0, sizeof(float) * panel_rows * tokens);
    const int64_t blocks = divide_up(panel.columns, Tile::values);
    const int64_t stretches = divide_up(blocks, Tile::stretch_tiles);
    Stretch stretch;
    for (int64_t index = 0; index < stretches; ++index) {
      stretch.first = index * Tile::stretch_tiles;
      stretch.count = static_cast<int>(lesser<int64_t>(Tile::stretch_tiles, blocks - stretch.first));
      stretch.ahead = look_ahead(panel, index, stretches);
      // The shares of tiles beyond the end of the rows.
      for (int i = stretch.count; i < Tile::stretch_tiles; ++i) {
        stretch.share(i, 0).prefetch();
        stretch.share(i, 1).prefetch();
      }
      multiply_stretch(rows, panel.columns, stretch, inputs, tokens, reinterpret_cast<Floats*>(sums));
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
