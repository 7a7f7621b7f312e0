// The vector operations of AVX-512 with VNNI. simd/portable.h says what each one does.
#pragma once

// GCC 12 warns of the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "formats/decoder.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline constexpr const char* set_name = "avx512";
inline constexpr int lanes = 16;
inline constexpr int registers = 32;

using Floats = float __attribute__((vector_size(64)));
using Integers = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

GATEFUSE_INLINE __m512i native(Words words) { return reinterpret_cast<__m512i>(words); }
GATEFUSE_INLINE Words as_words(__m512i value) { return reinterpret_cast<Words>(value); }

template <class Vector>
GATEFUSE_INLINE void pin(Vector& value) {
  asm("" : "+v"(value));
}

GATEFUSE_INLINE void load_transposed(const uint8_t* const* rows, int64_t offset, Words* words) {
  const auto part = [=](int row) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[row] + offset));
  };
  __m512i fours[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const __m256i low = _mm256_inserti128_si256(_mm256_castsi128_si256(part(i)), part(i + 4), 1);
    fours[i] =
        _mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi256_si512(low), part(i + 8), 2), part(i + 12), 3);
  }
  const __m512i low_first = _mm512_unpacklo_epi32(fours[0], fours[1]);
  const __m512i high_first = _mm512_unpackhi_epi32(fours[0], fours[1]);
  const __m512i low_second = _mm512_unpacklo_epi32(fours[2], fours[3]);
  const __m512i high_second = _mm512_unpackhi_epi32(fours[2], fours[3]);
  words[0] = as_words(_mm512_unpacklo_epi64(low_first, low_second));
  words[1] = as_words(_mm512_unpackhi_epi64(low_first, low_second));
  words[2] = as_words(_mm512_unpacklo_epi64(high_first, high_second));
  words[3] = as_words(_mm512_unpackhi_epi64(high_first, high_second));
}

GATEFUSE_INLINE Words look_up_bytes(Words codes, formats::CodeTable table) {
  const auto low = static_cast<int64_t>(table.low);
  const auto high = static_cast<int64_t>(table.high);
  return as_words(_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), native(codes)));
}

// Where each lane starts, for a byte shuffle.
inline constexpr Words lane_starts{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};

GATEFUSE_INLINE Words gather(const uint32_t* table, Words indices) {
  return as_words(_mm512_i32gather_epi32(native(indices), table, 4));
}

GATEFUSE_INLINE Words byte_four_times(Words words, int index) {
  return as_words(
      _mm512_shuffle_epi8(native(words), native((lane_starts + static_cast<uint32_t>(index)) * 0x01010101U)));
}

GATEFUSE_INLINE Words byte_of(Words words, int index) {
  const Words selector = lane_starts + (0x80808000U + static_cast<uint32_t>(index));
  return as_words(_mm512_shuffle_epi8(native(words), native(selector)));
}

inline constexpr int code_bias = 0;
GATEFUSE_INLINE Words add_products(Words sums, Words codes, Words inputs) {
  // With the intrinsic, GCC copies the sums before and after.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  return sums;
}

GATEFUSE_INLINE Floats multiply_add(Floats first, Floats second, Floats addend) {
  return _mm512_fmadd_ps(first, second, addend);
}

GATEFUSE_INLINE void store_low_bytes(const Words* words, uint8_t* bytes) {
  for (int i = 0; i < 2; ++i)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes) + i, _mm512_cvtepi32_epi8(native(words[i])));
}

GATEFUSE_INLINE Floats widen_low_halves(Words words) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(native(words)));
}

GATEFUSE_INLINE Floats swap_neighbours(Floats values) { return _mm512_permute_ps(values, 0xB1); }

GATEFUSE_INLINE Words load_high_shorts(const uint16_t* shorts) {
  return as_words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(shorts)))) << 16;
}

GATEFUSE_INLINE void store_high_shorts(Words words, uint16_t* shorts) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(shorts), _mm512_cvtepi32_epi16(native(words >> 16)));
}

GATEFUSE_INLINE Floats load_halves(const uint16_t* halves) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves)));
}

GATEFUSE_INLINE void store_halves(Floats values, uint16_t* halves) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(halves), _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

GATEFUSE_INLINE Floats broadcast_half(uint16_t half) {
  return _mm512_cvtph_ps(_mm256_set1_epi16(static_cast<int16_t>(half)));
}

GATEFUSE_INLINE Floats load_signed_bytes(const int8_t* bytes) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
