// A step is 256 values of one row, as four vectors of codes and one of scales. A format's Step has
//
//   arrange(sections)      the inputs, in the order of the codes
//   codes(bytes, vector)
//   scales(bytes)
//   run_vectors            how many neighbouring vectors share their scales
//   scale_places(vector)   which of the scales each lane's four codes have
//
// One with minimums adds
//
//   minimums(bytes)        in the lanes of the scales, or beside them
//   input_sums(sections)   for each minimum, the sum of the codes that it meets, as the bits of a float
#pragma once

#include "backends/cpu/kernels/dot_loop.h"

namespace gatefuse::cpu::GATEFUSE_SET::along_rows {

inline constexpr int step_vectors = 4;
inline constexpr int step_sections = 8;
inline constexpr int section_values = 32;
inline constexpr int step_columns = step_sections * section_values;
inline constexpr Words lane_numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

template <class Format>
struct Step;

template <class Format>
using SectionOf = typename DotLoopOf<Format>::Section;

struct StepInputs {
  Words codes[step_vectors];
  Floats factors;  // the inputs' scale, for each scale of the weights
};

GATEFUSE_INLINE Words pick(Words values, Words places) {
  return as_words(_mm512_permutexvar_epi32(native(places), native(values)));
}

GATEFUSE_INLINE Floats pick(Floats values, Words places) {
  return _mm512_permutexvar_ps(native(places), values);
}

// Moves each byte's `width` bits from bit `from` to bit `to`, and clears the others.
GATEFUSE_INLINE Words move_bits(Words words, Words from, int width, uint32_t to) {
  const Words turned = as_words(_mm512_rolv_epi32(native(words), native(to - from)));
  return turned & ((((1U << width) - 1) << to) * 0x01010101U);
}

GATEFUSE_INLINE Words join_halves(const void* low, const void* high) {
  return as_words(_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(low)), load<__m256i>(high), 1));
}

// Four times 16 bytes.
GATEFUSE_INLINE Words join_quarters(const void* first, size_t stride) {
  const auto quarter = [=](size_t index) {
    return load<__m128i>(static_cast<const uint8_t*>(first) + index * stride);
  };
  const __m256i low = _mm256_inserti128_si256(_mm256_castsi128_si256(quarter(0)), quarter(1), 1);
  return as_words(
      _mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi256_si512(low), quarter(2), 2), quarter(3), 3));
}

GATEFUSE_INLINE Words both_halves(const void* bytes) {
  return as_words(_mm512_broadcast_i64x4(load<__m256i>(bytes)));
}

// Vectors 2n and 2n + 1 are the low and high nibbles of the same bytes.
GATEFUSE_INLINE Words nibbles(const uint8_t* bytes, int vector) {
  return (load<Words>(bytes + vector / 2 * sizeof(Words)) >> (vector % 2 * 4)) & 0x0F0F0F0FU;
}

// The inputs in their own order, for a format with a scale for each group of 16 values.
template <class Section>
GATEFUSE_INLINE StepInputs arrange_groups(const Section* sections) {
  StepInputs inputs{};
  for (int64_t vector = 0; vector < step_vectors; ++vector)
    inputs.codes[vector] = join_halves(sections[2 * vector].codes, sections[2 * vector + 1].codes);
#pragma GCC unroll 16
  for (int group = 0; group < lanes; ++group) inputs.factors[group] = sections[group / 2].scale;
  return inputs;
}

// Each vector gets the words that `places(vector)` names, counted through all four.
template <class Places>
GATEFUSE_INLINE StepInputs pick_inputs(const StepInputs& given, Places places) {
  StepInputs inputs = given;
#pragma GCC unroll 4
  for (int vector = 0; vector < step_vectors; ++vector) {
    const Words own = places(vector);
    const auto among = [&](int first) {
      return as_words(
          _mm512_permutex2var_epi32(native(given.codes[first]), native(own), native(given.codes[first + 1])));
    };
    inputs.codes[vector] = own < 2U * lanes ? among(0) : among(2);
  }
  return inputs;
}

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
