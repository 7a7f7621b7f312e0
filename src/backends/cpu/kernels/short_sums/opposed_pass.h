// The arithmetic for codes that fill a byte.
#pragma once

#include "backends/cpu/kernels/short_sums/opposed_block.h"
#include "backends/cpu/kernels/short_sums/tile.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// Used as ShortPass is. A run is a span, and is summed in 32 bits.
template <class Format, int tokens, int vectors>
struct OpposedPass : BlockInputs<OpposedBlock<Format>, tokens> {
  using Input = OpposedBlock<Format>;
  using BlockInputs<Input, tokens>::BlockInputs;
  static constexpr int steps = Input::run_values / 4;

  GATEFUSE_INLINE void add_run(int64_t run, const Words (*codes)[vectors], const LaneScales<Format>* scales,
                               Words* totals) const {
    constexpr uint32_t one_twice = 0x00010001U;
    Words partial[tokens * vectors];
#pragma GCC unroll 16
    for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < tokens * vectors; ++i) {
        const Input& input = *this->inputs[i / vectors];
        const int64_t place = run * steps + step;
        const Words products = multiply_bytes(codes[step][i % vectors] ^ broadcast(input.masks[place]),
                                              broadcast(input.codes[place]));
        if (step == 0) partial[i] = broadcast(input.starts[run]);
        add_in_place(partial[i], multiply_shorts(products, broadcast(one_twice)));
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < tokens * vectors; ++i) {
      const auto multipliers = reinterpret_cast<Integers>(scales[i % vectors].multipliers[run]);
      totals[i] += Input::runs == 1 ? partial[i] : partial[i] * reinterpret_cast<Words>(multipliers >> 16);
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

}  // namespace gatefuse::cpu::GATEFUSE_SET
