// The scales of one block of `lanes` rows, with their multipliers as shorts.
#pragma once

#include "backends/cpu/kernels/lane_block.h"

namespace gatefuse::formats {
struct Q4_K;
struct Q5_K;
}  // namespace gatefuse::formats

namespace gatefuse::cpu::GATEFUSE_SET {

// The inputs that share a scale. With 256, one large value in a short row could take a gated product past its
// tolerance.
template <class Format>
inline constexpr int section_values_of = Format::block_values == 256 ? 128 : 32;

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
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                      const void* /*any format*/) {
#pragma GCC unroll 16
  for (int span = 0; span < LaneScales<Format>::spans; ++span) {
    const auto scales = Format::scales(block, span * Format::scale_values / formats::group_values);
    out.scale = scales.scale;
    const auto multiplier = reinterpret_cast<Words>(scales.multiplier);
    out.multipliers[span] = low_short_twice(multiplier);
    if constexpr (Format::has_minimum) {
      const auto term = reinterpret_cast<Words>(scales.minimum_multiplier);
      Words& pair = out.minimum_multipliers[span / 2];
      pair = span % 2 == 0 ? term & 0xFFFFU : pair | (term << 16);
      out.minimum = scales.minimum;
    }
  }
}

// The format that dominates real files decodes four multipliers at once.
template <class Format>
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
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
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                      const formats::Q5_K* /*format*/) {
  unpack_scales_of(block, out, static_cast<const formats::Q4_K*>(nullptr));
}

template <class Format>
GATEFUSE_INLINE void unpack_scales(const LaneBlock<Format>& block, LaneScales<Format>& out) {
  unpack_scales_of(block, out, static_cast<const Format*>(nullptr));
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
