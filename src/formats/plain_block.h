// The decoder interface over plain memory and 32-bit words, for code that has no registers of its own.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

// 16 codes, four to a word.
struct WordCodes {
  uint32_t words[4];

  GATEFUSE_INLINE uint32_t operator[](int index) const {
    return (words[index / 4] >> (index % 4 * 8)) & 0xFFU;
  }

  GATEFUSE_INLINE WordCodes field(int from, int width, int to = 0) const {
    const uint32_t mask = (((1U << width) - 1) << to) * 0x01010101U;
    // A rotation moves either way without a branch, and the mask drops what wrapped around.
    const auto right = static_cast<uint32_t>(from - to) & 31U;
    WordCodes result{};
    for (int i = 0; i < 4; ++i) {
#ifdef __CUDA_ARCH__
      result.words[i] = __funnelshift_r(words[i], words[i], right) & mask;
#else
      result.words[i] = ((words[i] >> right) | (words[i] << ((32 - right) & 31U))) & mask;
#endif
    }
    return result;
  }

  GATEFUSE_INLINE WordCodes operator|(WordCodes other) const {
    for (int i = 0; i < 4; ++i) other.words[i] |= words[i];
    return other;
  }

  GATEFUSE_INLINE WordCodes flip_sign() const {
    WordCodes result = *this;
    for (uint32_t& word : result.words) word ^= 0x80808080U;
    return result;
  }

  GATEFUSE_INLINE WordCodes look_up(CodeTable table) const {
    WordCodes result{};
    for (int i = 0; i < 4; ++i) {
#ifdef __CUDA_ARCH__
      // A byte permute selects among 8 bytes by nibble: look in both halves, then choose by bit 3.
      const uint32_t nibbles = __byte_perm(words[i] | (words[i] >> 4), 0, 0x4420);
      const uint32_t low = __byte_perm(table.low, table.low >> 32, nibbles & 0x7777U);
      const uint32_t high = __byte_perm(table.high, table.high >> 32, nibbles & 0x7777U);
      result.words[i] = __byte_perm(low, high, 0x3210U | ((nibbles & 0x8888U) >> 1));
#else
      for (int shift = 0; shift < 32; shift += 8) {
        const uint32_t code = words[i] >> shift;
        const uint64_t entries = (code & 8U) != 0 ? table.high : table.low;
        result.words[i] |= static_cast<uint32_t>((entries >> ((code & 7U) * 8)) & 0xFFU) << shift;
      }
#endif
    }
    return result;
  }

  // The low 16 bits of `bits`, one to a byte, at bit `to`.
  GATEFUSE_INLINE static WordCodes spread(uint32_t bits, int to) {
    WordCodes result{};
    for (int i = 0; i < 4; ++i)
      result.words[i] = ((((bits >> (4 * i)) & 15U) * 0x00204081U) & 0x01010101U) << to;
    return result;
  }
};

// Assumes no alignment.
struct PlainBlock {
  const uint8_t* data;

  GATEFUSE_INLINE uint32_t byte(int offset) const { return data[offset]; }
  GATEFUSE_INLINE float half(int offset) const { return half_to_float(read<uint16_t>(offset)); }
  GATEFUSE_INLINE WordCodes bytes(int offset) const { return read<WordCodes>(offset); }
  GATEFUSE_INLINE WordCodes bits(int offset, int to) const {
    return WordCodes::spread(read<uint16_t>(offset), to);
  }

  template <class Value>
  GATEFUSE_INLINE Value read(int offset) const {
    Value value;
    memcpy(&value, data + offset, sizeof(Value));
    return value;
  }
};

// Decodes the group that starts at value `first` of a row. Each product is exact in f32.
template <class Format, class Real>
GATEFUSE_INLINE void decode_group(const void* row, int64_t first, Real* values) {
  const PlainBlock block{static_cast<const uint8_t*>(row) +
                         first / Format::block_values * Format::block_bytes};
  const auto group = static_cast<int>(first % Format::block_values / group_values);
  const WordCodes codes = Format::codes(block, group);
  const Scales scales = Format::scales(block, group);
  const Real scale = static_cast<Real>(scales.scale) * static_cast<Real>(scales.multiplier);
  const Real minimum = static_cast<Real>(scales.minimum) * static_cast<Real>(scales.minimum_multiplier);
  for (int i = 0; i < group_values; ++i) {
    values[i] = scale * static_cast<Real>(static_cast<int>(codes[i]) - Format::zero) - minimum;
  }
}

// Decodes values [first, first + count) of a row. For a quantized format both are multiples of 16.
template <class Format, class Real>
GATEFUSE_INLINE void decode_values(const void* row, int64_t first, int64_t count, Real* values) {
  if constexpr (Format::quantized) {
    for (int64_t i = 0; i < count; i += group_values) decode_group<Format>(row, first + i, values + i);
  } else {
    const auto* bits = static_cast<const typename Format::Bits*>(row) + first;
    for (int64_t i = 0; i < count; ++i) values[i] = Format::to_float(bits[i]);
  }
}

}  // namespace gatefuse::formats
