// The main loop on 8-bit activations. For each section of a block,
//
//   sum += input scale * (scale * sum over runs of (multiplier * sum of (code - zero) * input)
//                         - minimum * sum over spans of (minimum multiplier * sum of input)).
//
// A step multiplies four codes of every row by four inputs of a token, which are broadcast.
#pragma once

#include "backends/cpu/kernels/short_sums/rounded_block.h"
#include "backends/cpu/kernels/short_sums/tile.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct IntegerLoop {
  using Tile = BlockTile<Format>;
  using Input = RoundedBlock<Format>;
  static constexpr const char* name = "int8 panels";
  static constexpr Encoding rounded{Input::values, sizeof(Input), Input::encode};
  static constexpr const Encoding* encoding = &rounded;

  // For so few tokens, storing a tile and loading it again costs more than it saves.
  static constexpr int most_direct_tokens = 2;

  template <int tokens>
  GATEFUSE_INLINE static void multiply(const Tile& tile, int64_t block, const std::byte* const* rows,
                                       typename Tile::Share upcoming, Floats* __restrict sums) {
    const Tokens<tokens, panel_vectors> pass(rows, block);
#pragma GCC unroll 1
    for (int64_t section = 0; section < Input::sections; ++section) {
      Words totals[tokens * panel_vectors] = {};
#pragma GCC unroll 1
      for (int64_t run = section * section_runs; run < (section + 1) * section_runs; ++run) {
        if (upcoming.wanted()) upcoming.template part<Input::runs>(run).prefetch();
        pass.add_run(run, &tile.codes[run * steps], tile.scales, totals);
      }
      pass.add_section(section, tile.scales, totals, sums);
    }
  }

  // The same arithmetic, on codes that go from the decoder straight to the multiplier.
  template <int tokens>
  GATEFUSE_INLINE static void multiply_directly(const LaneBlock<Format>& weights, int64_t block,
                                                const std::byte* const* rows, typename Tile::Share upcoming,
                                                Floats* __restrict sums) {
    const Tokens<tokens, 1> pass(rows, block);
    LaneScales<Format> scales;
    unpack_scales(weights, scales);
#pragma GCC unroll 16
    for (int section = 0; section < Input::sections; ++section) {
      Words totals[tokens] = {};
#pragma GCC unroll 16
      for (int index = 0; index < section_runs; ++index) {
        const int run = section * section_runs + index;
        upcoming.template part<Input::runs>(run).prefetch();

        Words codes[steps][1];
#pragma GCC unroll 16
        for (int step = 0; step < steps; step += 4) {
          const LaneCodes group = codes_of(weights, (run * steps + step) / 4);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) codes[step + i][0] = group.words[i];
        }
        pass.add_run(run, codes, &scales, totals);
      }
      pass.add_section(section, &scales, totals, sums);
    }
  }

 private:
  static constexpr int steps = Input::run_values / 4;
  static constexpr int section_runs = Input::runs / Input::sections;
  static constexpr int section_pairs = Input::span_pairs / Input::sections;

  // One block of a few tokens, against `vectors` vectors of rows. Totals are [token, vector].
  template <int tokens, int vectors>
  struct Tokens : BlockInputs<Input, tokens> {
    using BlockInputs<Input, tokens>::BlockInputs;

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
  };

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
