// Rounds activations to 8 bits. A section of them shares one scale, so that its sums are exact integers.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline constexpr int largest_input = 127;

// Returns the scale. The codes span the largest magnitude, or `least_range` if that is larger.
template <int values>
GATEFUSE_INLINE float round_section(const float* inputs, uint32_t* codes, float least_range = 0) {
  // Compared as integers, NaN is the largest magnitude, and so reaches the result through the scale.
  Integers magnitudes{};
  for (int i = 0; i < values; i += lanes)
    magnitudes = greater(magnitudes, load<Integers>(inputs + i) & INT32_MAX);
  auto largest_bits = bit_cast<int32_t>(least_range);
  for (int lane = 0; lane < lanes; ++lane) largest_bits = greater<int32_t>(largest_bits, magnitudes[lane]);
  const auto largest = bit_cast<float>(largest_bits);
  const Floats inverse = broadcast(largest > 0x1p-120F ? largest_input / largest : 0.0F);
  for (int first = 0; first < values; first += 32) {
    Words rounded[32 / lanes];
    for (int i = 0; i < 32 / lanes; ++i) {
      const Floats shifted =
          multiply_add(load<Floats>(inputs + (first + i * lanes)), inverse, broadcast(rounder));
      rounded[i] = reinterpret_cast<Words>(shifted) - rounder_bits;
    }
    store_low_bytes(rounded, reinterpret_cast<uint8_t*>(codes) + first);
  }
  return largest / largest_input;
}

// The sums of the even and of the odd codes, each with 128 added, as two shorts. The bias keeps one from
// borrowing from the other.
GATEFUSE_INLINE uint32_t biased_sums(const uint32_t* codes, int count) {
  uint32_t sums = 0;
  for (int i = 0; i < count / 4; ++i) {
    const uint32_t biased = codes[i] ^ 0x80808080U;
    sums += (biased & 0x00FF00FFU) + ((biased >> 8) & 0x00FF00FFU);
  }
  return sums;
}

// What two shorts start from, if they are to sum (code - zero) * input: -zero times the sum of their inputs.
// They may wrap on the way, as long as what they end with fits.
GATEFUSE_INLINE uint32_t short_starts(const uint32_t* codes, int count, int zero) {
  const auto start = [=](uint32_t biased) { return ((64U * count - biased) * zero) & 0xFFFFU; };
  const uint32_t sums = biased_sums(codes, count);
  return start(sums) | (start(sums >> 16) << 16);
}

GATEFUSE_INLINE int sum_of_codes(const uint32_t* codes, int count) {
  const uint32_t sums = biased_sums(codes, count);
  return static_cast<int>((sums & 0xFFFFU) + (sums >> 16)) - 128 * count;
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
