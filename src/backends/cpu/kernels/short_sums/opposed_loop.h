// The main loop for codes that fill a byte, on the inputs of opposed_block.h.
#pragma once

#include "backends/cpu/kernels/short_sums/opposed_block.h"
#include "backends/cpu/kernels/short_sums/tile.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct OpposedLoop {
  using Input = OpposedBlock<Format>;
  static constexpr const char* name = "int8 panels";
  static constexpr Encoding rounded{Input::values, sizeof(Input), Input::encode};
  static constexpr const Encoding* encoding = &rounded;
  static constexpr int most_direct_tokens = 2;

  using Tile = BlockTile<Format>;

  template <int tokens>
  GATEFUSE_INLINE static void multiply(const Tile& tile, int64_t block, const std::byte* const* rows,
                                       typename Tile::Share upcoming, Floats* __restrict sums) {
    const Tokens<tokens, panel_vectors> pass(rows, block);
#pragma GCC unroll 1
    for (int64_t section = 0; section < Input::sections; ++section) {
      Words totals[tokens * panel_vectors] = {};
#pragma GCC unroll 1
      for (int64_t span = section * section_spans; span < (section + 1) * section_spans; ++span) {
        if (upcoming.wanted()) upcoming.template part<Input::spans>(span).prefetch();
        pass.add_span(span, &tile.codes[span * steps], tile.scales, totals);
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
      for (int index = 0; index < section_spans; ++index) {
        const int span = section * section_spans + index;
        upcoming.template part<Input::spans>(span).prefetch();
        Words codes[steps][1];
#pragma GCC unroll 16
        for (int step = 0; step < steps; ++step)
          codes[step][0] = codes_of(weights, (span * steps + step) / 4).words[step % 4];
        pass.add_span(span, codes, &scales, totals);
      }
      pass.add_section(section, &scales, totals, sums);
    }
  }

 private:
  static constexpr int steps = Format::scale_values / 4;
  static constexpr int section_spans = Input::spans / Input::sections;

  // One block of a few tokens, against `vectors` vectors of rows. Totals are [token, vector].
  template <int tokens, int vectors>
  struct Tokens : BlockInputs<Input, tokens> {
    using BlockInputs<Input, tokens>::BlockInputs;

    GATEFUSE_INLINE void add_span(int64_t span, const Words (*codes)[vectors],
                                  const LaneScales<Format>* scales, Words* totals) const {
      constexpr uint32_t one_twice = 0x00010001U;
      Words partial[tokens * vectors];
#pragma GCC unroll 16
      for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
        for (int i = 0; i < tokens * vectors; ++i) {
          const Input& input = *this->inputs[i / vectors];
          const int64_t place = span * steps + step;
          const Words products = multiply_bytes(codes[step][i % vectors] ^ broadcast(input.masks[place]),
                                                broadcast(input.codes[place]));
          if (step == 0) partial[i] = broadcast(input.starts[span]);
          add_in_place(partial[i], multiply_shorts(products, broadcast(one_twice)));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < tokens * vectors; ++i) {
        const auto multipliers = reinterpret_cast<Integers>(scales[i % vectors].multipliers[span]);
        totals[i] += Input::spans == 1 ? partial[i] : partial[i] * reinterpret_cast<Words>(multipliers >> 16);
      }
    }

    GATEFUSE_INLINE void add_section(int64_t section, const LaneScales<Format>* scales, const Words* totals,
                                     Floats* sums) const {
#pragma GCC unroll 16
      for (int i = 0; i < tokens * vectors; ++i) {
        Floats& sum = sums[i / vectors * panel_vectors + i % vectors];
        sum = multiply_add(to_floats(totals[i]) * scales[i % vectors].scale,
                           broadcast(this->inputs[i / vectors]->scales[section]), sum);
      }
    }
  };
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
