// The decoders. A tile is one block of each row of a panel, unpacked so that a lane is a row.
//
// A tile has `values` columns, which take `row_bytes` of a row. `group(index, vector)` gives a function
// from 0..15 to that column's weights.
#pragma once

#include "backends/cpu/kernels/decode.h"
#include "backends/cpu/kernels/lane_scales.h"
#include "backends/cpu/kernels/upcoming.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct CodeTile {
  static constexpr int values = Format::block_values;
  static constexpr int row_bytes = Format::block_bytes;
  static constexpr int groups = values / formats::group_values;
  static constexpr int stretch_tiles = piece_values / values;
  using Share = UpcomingShare<stretch_tiles, row_bytes>;

  Words codes[values / 4][panel_vectors];
  LaneScales<Format> scales[panel_vectors];

  __attribute__((noinline)) static void unpack(const uint8_t* const* __restrict rows, int64_t block_index,
                                               int64_t /*columns*/, Share upcoming,
                                               CodeTile* __restrict tile) {
#pragma GCC unroll 1
    for (int vector = 0; vector < panel_vectors; ++vector) {
      const LaneBlock<Format> block{rows + vector * lanes, block_index * row_bytes};
      upcoming.template part<panel_vectors>(vector).prefetch();
      unpack_scales(block, tile->scales[vector]);
#pragma GCC unroll 16
      for (int group = 0; group < groups; ++group) {
        const LaneCodes group_codes = Format::codes(block, group);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) tile->codes[group * 4 + i][vector] = group_codes.words[i];
      }
    }
  }

  struct Group {
    const Words* codes;
    Floats scale;
    Floats offset;

    GATEFUSE_INLINE Floats operator()(int column) const {
      return multiply_add(to_floats(byte_of(codes[column / 4 * panel_vectors], column % 4)), scale, offset);
    }
  };

  GATEFUSE_INLINE Group group(int index, int vector) const {
    const auto high_short = [](Words words) {
      return __builtin_convertvector(reinterpret_cast<Integers>(words) >> 16, Floats);
    };
    const LaneScales<Format>& all = scales[vector];
    const int span = index / (Format::scale_values / formats::group_values);
    const Floats scale = all.scale * high_short(all.multipliers[span]);
    Floats offset = scale * static_cast<float>(-Format::zero);
    if constexpr (Format::has_minimum) {
      offset -= all.minimum * high_short(all.minimum_multipliers[span / 2] << (span % 2 == 0 ? 16 : 0));
    }
    return {&codes[0][0] + (index * 4 * panel_vectors + vector), scale, offset};
  }
};

// Zeros follow the end of a row.
template <class Format>
struct FloatTile {
  static constexpr int values = 32;
  static constexpr int row_bytes = values * Format::block_bytes;
  static constexpr int groups = values / formats::group_values;
  static constexpr int stretch_tiles = 4;
  using Share = UpcomingShare<stretch_tiles, row_bytes>;

  Floats weights[values][panel_vectors];

  static void unpack(const uint8_t* const* rows, int64_t block_index, int64_t columns, Share upcoming,
                     FloatTile* __restrict tile) {
    const int64_t first = block_index * values;
    if (Format::type == Type::f32 && first + values <= columns) {
      transpose(rows, block_index * row_bytes, upcoming, tile);
      return;
    }
    alignas(Floats) float decoded[panel_rows][values];
    const uint8_t* decoded_rows[panel_rows];
    for (int row = 0; row < panel_rows; ++row) {
      const auto* source = reinterpret_cast<const std::byte*>(rows[row]);
      if (first + values <= columns) {
        decode<Format>(source, first, values, decoded[row]);
      } else {
        memset(decoded[row], 0, sizeof(decoded[row]));
        decode<Format>(source, first, columns - first, decoded[row]);
      }
      decoded_rows[row] = reinterpret_cast<const uint8_t*>(decoded[row]);
    }
    transpose(decoded_rows, 0, upcoming, tile);
  }

  static void transpose(const uint8_t* const* rows, int64_t start, Share upcoming,
                        FloatTile* __restrict tile) {
    for (int vector = 0; vector < panel_vectors; ++vector) {
      upcoming.template part<panel_vectors>(vector).prefetch();
      for (int column = 0; column < values; column += 4) {
        Words words[4];
        load_transposed(rows + vector * lanes, start + column * int64_t{sizeof(float)}, words);
        for (int i = 0; i < 4; ++i) tile->weights[column + i][vector] = reinterpret_cast<Floats>(words[i]);
      }
    }
  }

  struct Group {
    const Floats* weights;

    GATEFUSE_INLINE Floats operator()(int column) const { return weights[column * panel_vectors]; }
  };

  GATEFUSE_INLINE Group group(int index, int vector) const {
    return {&weights[0][0] + (index * formats::group_values * panel_vectors + vector)};
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
