// Activations rounded to 8 bits, for one block of weights. A section of them shares one scale, so that its
// sum is an exact integer. The sums that a format's zero and minimum need are made here, once for all rows.
#pragma once

#include "backends/cpu/kernels/lane_scales.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct RoundedBlock {
  static constexpr int values = Format::block_values;
  // With 256, one large value in a short row could take a gated product past its tolerance.
  static constexpr int section_values = lesser(values, 128);
  static constexpr int sections = values / section_values;
  static constexpr int largest_input = 127;
  static constexpr int largest_weight = greater(Format::zero, Format::largest_code - Format::zero);
  // A run is the values whose products are summed in a lane's two shorts, half in each.
  static constexpr int values_that_fit = 2 * (INT16_MAX / (largest_weight * largest_input));
  static constexpr bool short_sums = values_that_fit >= formats::group_values;
  static constexpr int run_values =
      values_that_fit >= Format::scale_values || !short_sums ? Format::scale_values : formats::group_values;
  static constexpr int runs = values / run_values;
  static constexpr bool has_starts = short_sums && Format::zero != 0;
  static constexpr int span_pairs = LaneScales<Format>::span_pairs;

  uint32_t codes[values / 4];
  // What a run's two shorts start from: -zero times the sum of their inputs. They may wrap on the way,
  // since what they end with fits.
  uint32_t starts[has_starts ? runs : 1];
  uint32_t span_sums[Format::has_minimum ? span_pairs : 1];  // paired as the minimum's multipliers are
  float scales[sections];

  static void encode(const float* inputs, int count, std::byte* blocks) {
    for (int i = 0; i < count / values; ++i) {
      auto& block = reinterpret_cast<RoundedBlock*>(blocks)[i];
      for (int section = 0; section < sections; ++section)
        block.round(inputs + (i * values + section * section_values), section);
      if constexpr (has_starts || Format::has_minimum) block.sum();
    }
  }

 private:
  GATEFUSE_INLINE void round(const float* inputs, int section) {
    // Compared as integers, NaN is the largest magnitude, and so reaches the result through the scale.
    Integers magnitudes{};
    for (int i = 0; i < section_values; i += lanes)
      magnitudes = greater(magnitudes, load<Integers>(inputs + i) & INT32_MAX);
    int32_t largest_bits = 0;
    for (int lane = 0; lane < lanes; ++lane) largest_bits = greater<int32_t>(largest_bits, magnitudes[lane]);
    const auto largest = bit_cast<float>(largest_bits);
    scales[section] = largest / largest_input;
    const Floats inverse = broadcast(largest > 0x1p-120F ? largest_input / largest : 0.0F);
    for (int first = 0; first < section_values; first += 4 * lanes) {
      Words rounded[4];
      for (int i = 0; i < 4; ++i) {
        const Floats shifted =
            multiply_add(load<Floats>(inputs + (first + i * lanes)), inverse, broadcast(rounder));
        rounded[i] = reinterpret_cast<Words>(shifted) - rounder_bits;
      }
      store_low_bytes(rounded, reinterpret_cast<uint8_t*>(codes) + (section * section_values + first));
    }
  }

  GATEFUSE_INLINE void sum() {
    // With 128 added to each code, the two shorts of a word add up without a borrow between them.
    const auto biased_sums = [this](int first, int count) {
      uint32_t sums = 0;
      for (int i = first / 4; i < (first + count) / 4; ++i) {
        const uint32_t biased = codes[i] ^ 0x80808080U;
        sums += (biased & 0x00FF00FFU) + ((biased >> 8) & 0x00FF00FFU);
      }
      return sums;
    };
    if constexpr (has_starts) {
      const auto start = [](uint32_t biased) {
        return ((64U * run_values - biased) * Format::zero) & 0xFFFFU;
      };
      for (int run = 0; run < runs; ++run) {
        const uint32_t sums = biased_sums(run * run_values, run_values);
        starts[run] = start(sums) | (start(sums >> 16) << 16);
      }
    }
    if constexpr (Format::has_minimum) {
      for (int span = 0; span < LaneScales<Format>::spans; ++span) {
        const uint32_t sums = biased_sums(span * Format::scale_values, Format::scale_values);
        const uint32_t total = (sums + (sums >> 16) - 128U * Format::scale_values) & 0xFFFFU;
        span_sums[span / 2] = span % 2 == 0 ? total : span_sums[span / 2] | (total << 16);
      }
    }
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
