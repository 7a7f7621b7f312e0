// Activations rounded to 8 bits, for one block of weights. The sums that a format's zero and minimum need are
// made here, once for all rows.
#pragma once

#include "backends/cpu/kernels/rounding.h"
#include "backends/cpu/kernels/short_sums/lane_scales.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct RoundedBlock {
  static constexpr int values = Format::block_values;
  static constexpr int section_values = section_values_of<Format>;
  static constexpr int sections = values / section_values;
  static constexpr int largest_weight = greater(Format::zero, Format::largest_code - Format::zero);
  // A run is the values whose products are summed in a lane's two shorts, half in each.
  static constexpr int values_that_fit = 2 * (INT16_MAX / (largest_weight * largest_input));
  static_assert(values_that_fit >= formats::group_values);
  static constexpr int run_values =
      values_that_fit >= Format::scale_values ? Format::scale_values : formats::group_values;
  static constexpr int runs = values / run_values;
  static constexpr bool has_starts = Format::zero != 0;
  static constexpr int span_pairs = LaneScales<Format>::span_pairs;

  uint32_t codes[values / 4];
  uint32_t starts[has_starts ? runs : 1];
  uint32_t span_sums[Format::has_minimum ? span_pairs : 1];  // paired as the minimum's multipliers are
  float scales[sections];

  static void encode(const float* inputs, int count, std::byte* blocks) {
    for (int i = 0; i < count / values; ++i) {
      auto& block = reinterpret_cast<RoundedBlock*>(blocks)[i];
      for (int section = 0; section < sections; ++section) {
        const int first = section * section_values;
        block.scales[section] =
            round_section<section_values>(inputs + (i * values + first), block.codes + first / 4);
      }
      if constexpr (has_starts || Format::has_minimum) block.sum();
    }
  }

 private:
  GATEFUSE_INLINE void sum() {
    if constexpr (has_starts) {
      for (int run = 0; run < runs; ++run)
        starts[run] = short_starts(codes + run * run_values / 4, run_values, Format::zero);
    }
    if constexpr (Format::has_minimum) {
      for (int span = 0; span < LaneScales<Format>::spans; ++span) {
        const uint32_t total =
            sum_of_codes(codes + span * Format::scale_values / 4, Format::scale_values) & 0xFFFFU;
        span_sums[span / 2] = span % 2 == 0 ? total : span_sums[span / 2] | (total << 16);
      }
    }
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
