// One block of each row of a panel, unpacked so that a lane is a row.
#pragma once

#include "backends/cpu/kernels/short_sums/lane_scales.h"
#include "backends/cpu/kernels/upcoming.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// One block of each of a few tokens.
template <class Input, int tokens>
struct BlockInputs {
  const Input* inputs[tokens];

  GATEFUSE_INLINE BlockInputs(const std::byte* const* rows, int64_t block) {
#pragma GCC unroll 16
    for (int token = 0; token < tokens; ++token)
      inputs[token] = reinterpret_cast<const Input*>(rows[token]) + block;
  }
};

// Codes that fill a byte are signed here, as they are stored.
template <class Format>
GATEFUSE_INLINE LaneCodes codes_of(const LaneBlock<Format>& block, int group) {
  const LaneCodes codes = Format::codes(block, group);
  return Format::zero == 128 ? codes.flip_sign() : codes;
}

template <class Format>
struct BlockTile {
  static constexpr int values = Format::block_values;
  static constexpr int row_bytes = Format::block_bytes;
  static constexpr int groups = values / formats::group_values;
  static constexpr int stretch_tiles = piece_values / values;
  using Share = UpcomingShare<stretch_tiles, row_bytes>;

  Words codes[values / 4][panel_vectors];
  LaneScales<Format> scales[panel_vectors];

  __attribute__((noinline)) static void unpack(const uint8_t* const* __restrict rows, int64_t block_index,
                                               Share upcoming, BlockTile* __restrict tile) {
#pragma GCC unroll 1
    for (int vector = 0; vector < panel_vectors; ++vector) {
      const LaneBlock<Format> block{rows + vector * lanes, block_index * row_bytes};
      upcoming.template part<panel_vectors>(vector).prefetch();
      unpack_scales(block, tile->scales[vector]);
#pragma GCC unroll 16
      for (int group = 0; group < groups; ++group) {
        const LaneCodes group_codes = codes_of(block, group);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) tile->codes[group * 4 + i][vector] = group_codes.words[i];
      }
    }
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
