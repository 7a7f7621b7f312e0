// The main loop on 8-bit activations. For each section of a block,
//
//   sum += input scale * (scale * sum over runs of (multiplier * sum of (code - zero) * input)
//                         - minimum * sum over spans of (minimum multiplier * sum of input)).
//
// A step multiplies four codes of every row by four inputs of a token, which are broadcast.
#pragma once

#include <type_traits>

#include "backends/cpu/kernels/short_sums/opposed_pass.h"
#include "backends/cpu/kernels/short_sums/short_pass.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct IntegerLoop {
  using Tile = BlockTile<Format>;
  template <int tokens, int vectors>
  using Pass = std::conditional_t<Format::zero == 128, OpposedPass<Format, tokens, vectors>,
                                  ShortPass<Format, tokens, vectors>>;
  using Input = typename Pass<1, 1>::Input;
  static constexpr const char* name = "int8 panels";
  static constexpr Encoding rounded{Input::values, sizeof(Input), Input::encode};
  static constexpr const Encoding* encoding = &rounded;

  // For so few tokens, storing a tile and loading it again costs more than it saves.
  static constexpr int most_direct_tokens = 2;

  template <int tokens>
  GATEFUSE_INLINE static void multiply(const Tile& tile, int64_t block, const std::byte* const* rows,
                                       typename Tile::Share upcoming, Floats* __restrict sums) {
    const Pass<tokens, panel_vectors> pass(rows, block);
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
    const Pass<tokens, 1> pass(rows, block);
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
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
