// The vector operations that kernels need, in the compiler's vector extensions, for any little-endian CPU.
// A lane has 32 bits, which also serve as two shorts or four bytes.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::cpu::portable {

inline constexpr const char* set_name = "portable";
inline constexpr int lanes = 4;
inline constexpr int registers = 16;

using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using SignedShorts = int16_t __attribute__((vector_size(16)));
using UnsignedShorts = uint16_t __attribute__((vector_size(16)));

// Hides a value from the optimizer, which would otherwise regroup long sums and spill registers.
template <class Vector>
GATEFUSE_INLINE void pin(Vector& value) {
#if defined(__SSE2__)
  asm("" : "+x"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+m"(value));
#endif
}

// Reads 16 bytes of each of `lanes` rows: words[i][lane] is word i of rows[lane].
GATEFUSE_INLINE void load_transposed(const uint8_t* const* rows, int64_t offset, Words* words) {
  Words loaded[lanes];
#pragma GCC unroll 4
  for (int lane = 0; lane < lanes; ++lane) memcpy(&loaded[lane], rows[lane] + offset, sizeof(Words));
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) words[i] = Words{loaded[0][i], loaded[1][i], loaded[2][i], loaded[3][i]};
}

// Replaces each byte, which is below 16, by its entry.
GATEFUSE_INLINE Words look_up_bytes(Words codes, formats::CodeTable table) {
  using Octets = uint8_t __attribute__((vector_size(16)));
  Octets result{};
#pragma GCC unroll 16
  for (uint8_t code = 0; code < 16; ++code) {
    const auto entry = static_cast<uint8_t>((code < 8 ? table.low : table.high) >> (code % 8 * 8));
    result |= reinterpret_cast<Octets>(reinterpret_cast<Octets>(codes) == code) & entry;
  }
  return reinterpret_cast<Words>(result);
}

GATEFUSE_INLINE Words gather(const uint32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

GATEFUSE_INLINE Words byte_four_times(Words words, int index) {
  return ((words >> (8 * index)) & 0xFFU) * 0x01010101U;
}

GATEFUSE_INLINE Words byte_of(Words words, int index) { return (words >> (8 * index)) & 0xFFU; }

// Extended by their sign.
GATEFUSE_INLINE UnsignedShorts odd_bytes(Words words) {
  return reinterpret_cast<UnsignedShorts>(reinterpret_cast<SignedShorts>(words) >> 8);
}
GATEFUSE_INLINE UnsignedShorts even_bytes(Words words) {
  return odd_bytes(reinterpret_cast<Words>(reinterpret_cast<UnsignedShorts>(words) << 8));
}

// Each lane is the sum of the products of its two signed shorts.
GATEFUSE_INLINE Words multiply_shorts(Words first, Words second) {
#ifdef __SSE2__
  // Every x86-64 has this, and no 32-bit multiplication.
  return reinterpret_cast<Words>(__builtin_ia32_pmaddwd128(reinterpret_cast<SignedShorts>(first),
                                                           reinterpret_cast<SignedShorts>(second)));
#else
  const auto high = [](Words words) { return reinterpret_cast<Integers>(words) >> 16; };
  return reinterpret_cast<Words>(high(first << 16) * high(second << 16) + high(first) * high(second));
#endif
}

// Adds to each lane the products of its four unsigned codes, less the bias, and its four signed inputs.
inline constexpr int code_bias = 0;
GATEFUSE_INLINE Words add_products(Words sums, Words codes, Words inputs) {
  return sums + multiply_shorts(codes & 0x00FF00FFU, reinterpret_cast<Words>(even_bytes(inputs))) +
         multiply_shorts((codes >> 8) & 0x00FF00FFU, reinterpret_cast<Words>(odd_bytes(inputs)));
}

// Fused or not, but always the same way.
GATEFUSE_INLINE Floats multiply_add(Floats first, Floats second, Floats addend) {
  return first * second + addend;
}

// Narrows 32 integers that fit a signed byte.
GATEFUSE_INLINE void store_low_bytes(const Words* words, uint8_t* bytes) {
  for (int i = 0; i < 32; ++i) bytes[i] = static_cast<uint8_t>(words[i / lanes][i % lanes]);
}

// The f16 in the low short of each lane.
GATEFUSE_INLINE Floats widen_low_halves(Words words) {
  const auto magnitude = reinterpret_cast<Integers>(words & 0x7FFFU);
  const Integers normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
  const auto subnormal = reinterpret_cast<Integers>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
  const auto bits = reinterpret_cast<Words>(magnitude >= 0x0400 ? normal : subnormal);
  return reinterpret_cast<Floats>(bits | ((words & 0x8000U) << 16));
}

GATEFUSE_INLINE Floats swap_neighbours(Floats values) {
  return Floats{values[1], values[0], values[3], values[2]};
}

// Between shorts in memory and the high short of each lane, which is how BF16 lies in a float.
using PackedShorts = uint16_t __attribute__((vector_size(8)));
GATEFUSE_INLINE Words load_high_shorts(const uint16_t* shorts) {
  PackedShorts packed;
  memcpy(&packed, shorts, sizeof(packed));
  return __builtin_convertvector(packed, Words) << 16;
}

GATEFUSE_INLINE void store_high_shorts(Words words, uint16_t* shorts) {
  const auto packed = __builtin_convertvector(words >> 16, PackedShorts);
  memcpy(shorts, &packed, sizeof(packed));
}

GATEFUSE_INLINE Floats load_halves(const uint16_t* halves) {
  return widen_low_halves(Words{halves[0], halves[1], halves[2], halves[3]});
}

GATEFUSE_INLINE void store_halves(Floats values, uint16_t* halves) {
  for (int lane = 0; lane < lanes; ++lane) halves[lane] = float_to_half(values[lane]);
}

GATEFUSE_INLINE Floats broadcast_half(uint16_t half) { return half_to_float(half) - Floats{}; }

// One signed byte for each lane.
GATEFUSE_INLINE Floats load_signed_bytes(const int8_t* bytes) {
  uint32_t four = 0;
  memcpy(&four, bytes, sizeof(four));
  const Words highest{four << 24, four << 16, four << 8, four};
  return __builtin_convertvector(reinterpret_cast<Integers>(highest) >> 24, Floats);
}

}  // namespace gatefuse::cpu::portable
