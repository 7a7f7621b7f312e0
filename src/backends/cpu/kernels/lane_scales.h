// The scales of one block of `lanes` rows. Every format works through its own `scales`, a row at a time;
// the formats that dominate real files also have a faster unpack, of all rows at once.
#pragma once

#include "backends/cpu/kernels/lane_block.h"

namespace gatefuse::formats {
struct Q4_K;
struct Q5_K;
struct Q6_K;
}  // namespace gatefuse::formats

namespace gatefuse::cpu::GATEFUSE_SET {

// A span is the values that share their multipliers.
template <class Format>
struct LaneScales {
  static constexpr int spans = Format::block_values / Format::scale_values;
  static constexpr int span_pairs = divide_up(spans, 2);

  Floats scale;
  Floats minimum;
  Words multipliers[spans];               // the same in both shorts
  Words minimum_multipliers[span_pairs];  // an even span's in the low short, the next one's in the high
};

template <class Format>
GATEFUSE_INLINE void unpack_scales(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                   const void* /*any format*/) {
  for (int lane = 0; lane < lanes; ++lane) {
    const RowBlock row{block.rows[lane] + block.start};
    uint32_t pair = 0;
#pragma GCC unroll 16
    for (int span = 0; span < LaneScales<Format>::spans; ++span) {
      const formats::Scales scales = Format::scales(row, span * Format::scale_values / formats::group_values);
      if (span == 0) out.scale[lane] = scales.scale;
      out.multipliers[span][lane] = static_cast<uint16_t>(scales.multiplier) * 0x10001U;
      if constexpr (Format::has_minimum) {
        if (span == 0) out.minimum[lane] = scales.minimum;
        const uint32_t multiplier = static_cast<uint16_t>(scales.minimum_multiplier);
        pair = span % 2 == 0 ? multiplier : pair | (multiplier << 16);
        out.minimum_multipliers[span / 2][lane] = pair;
      }
    }
  }
}

template <class Format>
GATEFUSE_INLINE void unpack_scales(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                   const formats::Q4_K* /*format*/) {
  const LaneCodes head = block.bytes(0);
  out.scale = widen_low_halves(head.words[0]);
  out.minimum = widen_low_halves(head.words[0] >> 16);
  const auto last_four = [](Words low, Words top) {
    return (low & 0x0F0F0F0FU) | ((top >> 2) & 0x30303030U);
  };
  const Words multipliers[2] = {head.words[1] & 0x3F3F3F3FU, last_four(head.words[3], head.words[1])};
  const Words minimums[2] = {head.words[2] & 0x3F3F3F3FU, last_four(head.words[3] >> 4, head.words[2])};
#pragma GCC unroll 8
  for (int span = 0; span < 8; ++span) {
    out.multipliers[span] = bytes_as_shorts(multipliers[span / 4], span % 4, span % 4);
    if (span % 2 == 0)
      out.minimum_multipliers[span / 2] = bytes_as_shorts(minimums[span / 4], span % 4, span % 4 + 1);
  }
}

template <class Format>
GATEFUSE_INLINE void unpack_scales(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                   const formats::Q5_K* /*format*/) {
  unpack_scales(block, out, static_cast<const formats::Q4_K*>(nullptr));
}

template <class Format>
GATEFUSE_INLINE void unpack_scales(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                   const formats::Q6_K* /*format*/) {
  using Signed = int16_t __attribute__((vector_size(sizeof(Words))));
  out.scale = widen_low_halves(block.word(208));
  const LaneCodes multipliers = block.bytes(192);
#pragma GCC unroll 16
  for (int span = 0; span < 16; ++span) {
    const Words twice = bytes_as_shorts(multipliers.words[span / 4], span % 4, span % 4);
    out.multipliers[span] = reinterpret_cast<Words>(reinterpret_cast<Signed>(twice << 8) >> 8);
  }
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
