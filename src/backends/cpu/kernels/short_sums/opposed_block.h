// Activations rounded to 8 bits, for a block of weights whose codes fill a byte.
//
// The instruction adds two products of bytes into a short, which such codes would overflow. It cannot if the
// two inputs have opposite signs. So where they have the same, the second is negated, and its code is
// complemented to make up for that. What is left over is the sum for weights of zero, which a run starts
// from.
#pragma once

#include "backends/cpu/kernels/rounding.h"
#include "backends/cpu/kernels/short_sums/lane_scales.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct OpposedBlock {
  static_assert(Format::zero == 128 && !Format::has_minimum && Format::scale_values == sizeof(Words));
  static constexpr int values = Format::block_values;
  static constexpr int section_values = section_values_of<Format>;
  static constexpr int sections = values / section_values;
  static constexpr int run_values = Format::scale_values;
  static constexpr int runs = values / run_values;

  uint32_t codes[values / 4];
  uint32_t masks[values / 4];  // which make signed codes unsigned, and complement some
  uint32_t starts[runs];
  float scales[sections];

  static void encode(const float* inputs, int count, std::byte* blocks) {
    for (int i = 0; i < count / values; ++i) {
      auto& block = reinterpret_cast<OpposedBlock*>(blocks)[i];
      for (int section = 0; section < sections; ++section) {
        const int first = section * section_values;
        block.scales[section] =
            round_section<section_values>(inputs + (i * values + first), block.codes + first / 4);
      }
      for (int run = 0; run < runs; ++run) block.oppose(run);
    }
  }

 private:
  GATEFUSE_INLINE void oppose(int run) {
    const auto rounded = load<Words>(codes + run * lanes);
    const Words alike = (~(rounded ^ (rounded << 8)) >> 7) & 0x01000100U;
    const Words flips = (alike << 8) - alike;
    const auto opposed =
        reinterpret_cast<Words>(reinterpret_cast<Bytes>(rounded ^ flips) + reinterpret_cast<Bytes>(alike));
    const Words own_masks = flips ^ 0x80808080U;
    save(opposed, codes + run * lanes);
    save(own_masks, masks + run * lanes);

    const Words for_zeros = multiply_shorts(multiply_bytes(own_masks, opposed), broadcast(0x00010001U));
    starts[run] = 0;
    for (int lane = 0; lane < lanes; ++lane) starts[run] -= for_zeros[lane];
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
