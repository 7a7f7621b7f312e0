// The arithmetic for codes whose products can be summed in shorts for a run.
#pragma once

#include "backends/cpu/kernels/short_sums/rounded_block.h"
#include "backends/cpu/kernels/short_sums/tile.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// One block of a few tokens, against `vectors` vectors of rows. Totals are [token, vector].
template <class Format, int tokens, int vectors>
struct ShortPass : BlockInputs<RoundedBlock<Format>, tokens> {
  using Input = RoundedBlock<Format>;
  using BlockInputs<Input, tokens>::BlockInputs;
  static constexpr int steps = Input::run_values / 4;

  GATEFUSE_INLINE void add_run(int64_t run, const Words (*codes)[vectors], const LaneScales<Format>* scales,
                               Words* totals) const {
    const int64_t span = run / (Format::scale_values / Input::run_values);
    Words partial[tokens * vectors];
#pragma GCC unroll 16
    for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < tokens * vectors; ++i) {
        const Input& input = *this->inputs[i / vectors];
        const Words products =
            multiply_bytes(codes[step][i % vectors], broadcast(input.codes[run * steps + step]));
        const Words start = Input::has_starts ? broadcast(input.starts[run]) : Words{};
        partial[i] = add_shorts(step == 0 ? start : partial[i], products);
        pin(partial[i]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < tokens * vectors; ++i) {
      totals[i] += multiply_shorts(partial[i], scales[i % vectors].multipliers[span]);
      if constexpr (vectors == 1) pin(totals[i]);
    }
  }

  GATEFUSE_INLINE void add_section(int64_t section, const LaneScales<Format>* scales, const Words* totals,
                                   Floats* sums) const {
#pragma GCC unroll 16
    for (int i = 0; i < tokens * vectors; ++i) {
      const Input& input = *this->inputs[i / vectors];
      Floats& sum = sums[i / vectors * panel_vectors + i % vectors];
      sum = multiply_add(scaled(totals[i], scales[i % vectors], input, section),
                         broadcast(input.scales[section]), sum);
    }
  }

 private:
  static constexpr int section_pairs = Input::span_pairs / Input::sections;

  GATEFUSE_INLINE static Floats scaled(Words total, const LaneScales<Format>& scales, const Input& input,
                                       int64_t section) {
    if constexpr (Format::has_minimum) {
      Words minimums{};
#pragma GCC unroll 16
      for (int i = 0; i < section_pairs; ++i) {
        const int64_t pair = section * section_pairs + i;
        minimums += multiply_shorts(scales.minimum_multipliers[pair], broadcast(input.span_sums[pair]));
      }
      return multiply_add(to_floats(total), scales.scale, -(to_floats(minimums) * scales.minimum));
    } else {
      return to_floats(total) * scales.scale;
    }
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
