// dot_loop.h's arithmetic for one token, on codes that go from the decoder straight to the multiplier.
#pragma once

#include "backends/cpu/kernels/dot_loop.h"
#include "backends/cpu/kernels/lane_block.h"
#include "backends/cpu/kernels/upcoming.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format, class Ahead>
GATEFUSE_INLINE Floats add_block(Floats total, const LaneBlock<Format>& block,
                                 const typename DotLoopOf<Format>::Section* inputs, Ahead ahead) {
  using Loop = DotLoopOf<Format>;
  constexpr int sections = Format::block_values / Loop::section_values;
  constexpr int span_groups = Loop::steps / 4;
#pragma GCC unroll 16
  for (int place = 0; place < sections * Loop::spans; ++place) {
    const auto& input = inputs[place / Loop::spans];
    const int span = place % Loop::spans;
    ahead.template part<sections * Loop::spans>(place).template prefetch<Cache::second>();
    Words partial = Loop::start(input, span);
#pragma GCC unroll 2
    for (int group = 0; group < span_groups; ++group) {
      const LaneCodes codes = Format::codes(block, place * span_groups + group);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        partial =
            add_products(partial, codes.words[i], broadcast(input.codes[span * Loop::steps + 4 * group + i]));
    }
    const auto scales = Format::scales(block, place * span_groups);
    total = Loop::add_scaled(
        total, partial, scales.scale * __builtin_convertvector(scales.multiplier, Floats),
        scales.minimum * __builtin_convertvector(scales.minimum_multiplier, Floats), input, span);
    pin(total);
  }
  return total;
}

template <class Format>
void multiply_one_token(const Panel& panel, const std::byte* input, float* sums) {
  using Loop = DotLoopOf<Format>;
  constexpr int stretch_blocks = piece_values / Format::block_values;
  constexpr int stretch_bytes = stretch_blocks * Format::block_bytes;
  const PanelRows rows(panel);
  const auto* sections = reinterpret_cast<const typename Loop::Section*>(input);
  const int64_t blocks = panel.columns / Format::block_values;
  const int64_t stretches = divide_up(blocks, stretch_blocks);
  memset(sums, 0, sizeof(float) * panel_rows);
  for (int64_t index = 0; index < stretches; ++index) {
    const auto ahead =
        look_ahead<Upcoming<panel_rows, stretch_bytes>>(panel, index, stretches, stretch_bytes);
    const int64_t first = index * stretch_blocks;
    const int64_t end = lesser(first + stretch_blocks, blocks);
#pragma GCC unroll 1
    for (int vector = 0; vector < panel_vectors; ++vector) {
      auto total = load<Floats>(sums + vector * lanes);
#pragma GCC unroll 1
      for (int64_t block = first; block < end; ++block) {
        total = add_block<Format>(
            total, {rows.starts + vector * lanes, block * Format::block_bytes},
            sections + block * (Format::block_values / Loop::section_values),
            ahead.template part<panel_vectors * stretch_blocks>(vector * stretch_blocks + block - first));
      }
      save(total, sums + vector * lanes);
    }
  }
}

template <class Format>
void multiply_by_dots(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
  // A codebook's lookups are quicker in a loop of their own.
  if constexpr (!formats::has_codebook<Format>) {
    if (tokens == 1) return multiply_one_token<Format>(panel, inputs[0], sums);
  }
  multiply_in_passes<SectionPasses<DotLoopOf<Format>>>(panel, inputs, tokens, sums);
}

template <class Format>
inline constexpr Matmul dot_matmul{"int8 panels", &DotLoopOf<Format>::template encoding<Format::zero>,
                                   multiply_by_dots<Format>};

}  // namespace gatefuse::cpu::GATEFUSE_SET
