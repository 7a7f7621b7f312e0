// The scales of one block of `lanes` rows. Every format works through its own `scales`, a row at a time;
// the formats that dominate real files also have a faster unpack, of all rows at once.
#pragma once

#include <type_traits>

#include "backends/cpu/kernels/lane_block.h"

namespace gatefuse::formats {
struct Q4_K;
struct Q5_K;
struct Q6_K;
struct Q5_0;
struct Q8_0;
struct MXFP4;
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
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                      const void* /*any format*/) {
  using Out = LaneScales<Format>;
  float scale[lanes];
  float minimum[lanes];
  uint32_t multipliers[Out::spans][lanes];
  uint32_t minimum_multipliers[Out::span_pairs][lanes] = {};
  for (int lane = 0; lane < lanes; ++lane) {
    const RowBlock row{block.rows[lane] + block.start};
#pragma GCC unroll 16
    for (int span = 0; span < Out::spans; ++span) {
      const formats::Scales scales = Format::scales(row, span * Format::scale_values / formats::group_values);
      scale[lane] = scales.scale;
      minimum[lane] = scales.minimum;
      multipliers[span][lane] = static_cast<uint16_t>(scales.multiplier) * 0x10001U;
      minimum_multipliers[span / 2][lane] |= uint32_t{static_cast<uint16_t>(scales.minimum_multiplier)}
                                             << (span % 2 * 16);
    }
  }
  out.scale = load<Floats>(scale);
  memcpy(out.multipliers, multipliers, sizeof(multipliers));
  if constexpr (Format::has_minimum) {
    out.minimum = load<Floats>(minimum);
    memcpy(out.minimum_multipliers, minimum_multipliers, sizeof(minimum_multipliers));
  }
}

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
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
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

template <class Format>
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                      const formats::Q5_0* /*format*/) {
  out.scale = widen_low_halves(block.word(0));
  out.multipliers[0] = broadcast(0x10001U);
}

template <class Format>
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                      const formats::Q8_0* /*format*/) {
  unpack_scales_of(block, out, static_cast<const formats::Q5_0*>(nullptr));
}

template <class Format>
GATEFUSE_INLINE void unpack_scales_of(const LaneBlock<Format>& block, LaneScales<Format>& out,
                                      const formats::MXFP4* /*format*/) {
  const Words exponent = block.word(0) & 0xFFU;
  out.scale = reinterpret_cast<Floats>(exponent < 2U ? (exponent + 1U) << 21 : (exponent - 1U) << 23);
  out.multipliers[0] = broadcast(0x10001U);
}

// With four lanes the faster unpacks gain little, and the general one gets tested on every format.
template <class Format>
GATEFUSE_INLINE void unpack_scales(const LaneBlock<Format>& block, LaneScales<Format>& out) {
  using Tag = std::conditional_t<(lanes > 4), Format, void>;
  unpack_scales_of(block, out, static_cast<const Tag*>(nullptr));
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
