// The vector operations of AVX2, FMA and F16C. simd/portable.h says what each one does.
#pragma once

#include <immintrin.h>

#include "formats/decoder.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline constexpr const char* set_name = "avx2";
inline constexpr int lanes = 8;
inline constexpr int registers = 16;

using Floats = float __attribute__((vector_size(32)));
using Integers = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

GATEFUSE_INLINE __m256i native(Words words) { return reinterpret_cast<__m256i>(words); }
GATEFUSE_INLINE Words as_words(__m256i value) { return reinterpret_cast<Words>(value); }

template <class Vector>
GATEFUSE_INLINE void pin(Vector& value) {
  asm("" : "+x"(value));
}

GATEFUSE_INLINE void load_transposed(const uint8_t* const* rows, int64_t offset, Words* words) {
  __m256i pairs[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    pairs[i] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows[i + 4] + offset),
                                   reinterpret_cast<const __m128i*>(rows[i] + offset));
  }
  const __m256i low_first = _mm256_unpacklo_epi32(pairs[0], pairs[1]);
  const __m256i high_first = _mm256_unpackhi_epi32(pairs[0], pairs[1]);
  const __m256i low_second = _mm256_unpacklo_epi32(pairs[2], pairs[3]);
  const __m256i high_second = _mm256_unpackhi_epi32(pairs[2], pairs[3]);
  words[0] = as_words(_mm256_unpacklo_epi64(low_first, low_second));
  words[1] = as_words(_mm256_unpackhi_epi64(low_first, low_second));
  words[2] = as_words(_mm256_unpacklo_epi64(high_first, high_second));
  words[3] = as_words(_mm256_unpackhi_epi64(high_first, high_second));
}

GATEFUSE_INLINE Words look_up_bytes(Words codes, formats::CodeTable table) {
  const auto low = static_cast<int64_t>(table.low);
  const auto high = static_cast<int64_t>(table.high);
  return as_words(_mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), native(codes)));
}

// The gather instruction is microcoded on many of these CPUs, and takes half as long again as these loads.
// They reach three words past each end of the table.
GATEFUSE_INLINE Words gather(const uint32_t* table, const Words& indices) {
  const auto around = [&](int lane) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(table - lane % 4 + indices[lane]));
  };
  const auto four = [&](int lane) {
    const __m128i two = _mm_blend_epi32(_mm_loadu_si32(table + indices[lane]), around(lane + 1), 2);
    return _mm_blend_epi32(_mm_blend_epi32(two, around(lane + 2), 4), around(lane + 3), 8);
  };
  return as_words(_mm256_set_m128i(four(4), four(0)));
}

GATEFUSE_INLINE Words byte_four_times(Words words, int index) {
  return as_words(_mm256_shuffle_epi8(
      native(words), native((Words{0, 4, 8, 12, 0, 4, 8, 12} + static_cast<uint32_t>(index)) * 0x01010101U)));
}

GATEFUSE_INLINE Words byte_of(Words words, int index) {
  const Words selector = Words{0, 4, 8, 12, 0, 4, 8, 12} + (0x80808000U + static_cast<uint32_t>(index));
  return as_words(_mm256_shuffle_epi8(native(words), native(selector)));
}

// In place of add_products, kernels/short_sums uses the next five.

// Two unsigned bytes of each lane, as its low and its high short.
GATEFUSE_INLINE Words bytes_as_shorts(Words words, int low, int high) {
  const Words selector = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x10001U + (0x80008000U + low + (high << 16));
  return as_words(_mm256_shuffle_epi8(native(words), native(selector)));
}

GATEFUSE_INLINE Words low_short_twice(Words words) {
  const Words selector = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101U + 0x01000100U;
  return as_words(_mm256_shuffle_epi8(native(words), native(selector)));
}

// Each short is the sum of the products of its two bytes, if that fits. Codes are unsigned.
GATEFUSE_INLINE Words multiply_bytes(Words codes, Words inputs) {
  return as_words(_mm256_maddubs_epi16(native(codes), native(inputs)));
}

GATEFUSE_INLINE Words multiply_shorts(Words first, Words second) {
  return as_words(_mm256_madd_epi16(native(first), native(second)));
}

// Left to itself, GCC adds into the other register and then moves the sum back.
GATEFUSE_INLINE void add_in_place(Words& sums, Words terms) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(terms));
}

GATEFUSE_INLINE Floats multiply_add(Floats first, Floats second, Floats addend) {
  return _mm256_fmadd_ps(first, second, addend);
}

GATEFUSE_INLINE void store_low_bytes(const Words* words, uint8_t* bytes) {
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(native(words[0]), native(words[1])),
                                            _mm256_packs_epi32(native(words[2]), native(words[3])));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(bytes),
                      _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

GATEFUSE_INLINE Floats widen_low_halves(Words words) {
  const __m256i low = native(words & 0xFFFFU);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

GATEFUSE_INLINE Floats swap_neighbours(Floats values) { return _mm256_permute_ps(values, 0xB1); }

GATEFUSE_INLINE Words load_high_shorts(const uint16_t* shorts) {
  return as_words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(shorts)))) << 16;
}

GATEFUSE_INLINE void store_high_shorts(Words words, uint16_t* shorts) {
  const __m256i high = native(words >> 16);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(shorts),
                   _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
}

GATEFUSE_INLINE Floats load_halves(const uint16_t* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

GATEFUSE_INLINE void store_halves(Floats values, uint16_t* halves) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(halves), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

GATEFUSE_INLINE Floats broadcast_half(uint16_t half) {
  return _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(half)));
}

GATEFUSE_INLINE Floats load_signed_bytes(const int8_t* bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes)));
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
