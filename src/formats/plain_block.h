// The decoder interface over plain memory and 32-bit words, for code that has no registers of its own.
#pragma once

#include "formats/codebook_tables.h"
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
#ifdef __CUDA_ARCH__
    // A byte permute selects among 8 bytes by nibble. From 8 on it repeats the byte's top bit, so each half
    // of a table of 7 bits gives 0 for the other's codes. The eighth bit must be 0, or else the code's own
    // top bit.
    constexpr uint64_t top_bits = 0x8080808080808080U;
    const auto select = [](uint64_t entries, uint32_t nibbles) {
      uint32_t bytes;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(bytes)
          : "r"(static_cast<uint32_t>(entries)), "r"(static_cast<uint32_t>(entries >> 32)), "r"(nibbles));
      return bytes;
    };
    if (const uint64_t tops = table.high & top_bits;
        (table.low & top_bits) == 0 && (tops == 0 || tops == top_bits)) {
      for (int i = 0; i < 4; ++i) {
        const uint32_t nibbles = __dp2a_hi(0x10000100U, words[i], __dp2a_lo(0x00100001U, words[i], 0U));
        result.words[i] = (select(table.low, nibbles) + select(table.high ^ tops, nibbles ^ 0x8888U)) |
                          (words[i] * 16 & static_cast<uint32_t>(tops));
      }
      return result;
    }
#endif
    for (int i = 0; i < 16; ++i) {
      const uint32_t code = (*this)[i];
      const uint64_t entries = (code & 8U) != 0 ? table.high : table.low;
      result.words[i / 4] |= static_cast<uint32_t>((entries >> ((code & 7U) * 8)) & 0xFFU) << (i % 4 * 8);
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

// The part of the interface that any reader of 32-bit words has.
struct WordReader {
  template <class Format, class Block>
  GATEFUSE_INLINE static WordCodes four_words(const Block& block, int group) {
    return {{Format::word(block, group, 0), Format::word(block, group, 1), Format::word(block, group, 2),
             Format::word(block, group, 3)}};
  }

  template <class Codebook>
  GATEFUSE_INLINE static uint32_t entry(uint32_t index, int part) {
    uint32_t levels = 0;
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(levels)
        : "r"(static_cast<uint32_t>(Codebook::levels)), "r"(static_cast<uint32_t>(Codebook::levels >> 32)),
          "r"(device_table<Codebook>.words[index] >> 16 * part));
#else
    const uint32_t numbers = host_table<Codebook, TableForm::selectors>.words[index] >> 16 * part;
    for (int i = 0; i < 4; ++i)
      levels |= static_cast<uint32_t>(Codebook::levels >> (numbers >> 4 * i & 7U) * 8 & 255) << 8 * i;
#endif
    return levels;
  }

  GATEFUSE_INLINE static uint32_t with_signs(uint32_t magnitudes, uint32_t bits, int part, uint32_t zero) {
    // Each of the four bits goes to the top of a byte, and from there to all of it.
    const uint32_t tops = (bits & 15U << 4 * part) * (0x10204080U >> 4 * part);
    uint32_t negative = 0;
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %1, 0, 0xBA98;" : "=r"(negative) : "r"(tops));
#else
    negative = (tops >> 7 & 0x01010101U) * 255;
#endif
    const uint32_t zeros = zero * 0x01010101U;
    return ((zeros - magnitudes) & negative) | ((zeros + magnitudes) & ~negative);
  }
};

// Assumes no alignment.
class PlainBlock : public WordReader {
 public:
  GATEFUSE_INLINE explicit PlainBlock(const uint8_t* data) : data_(data) {}

  template <class Format>
  GATEFUSE_INLINE WordCodes words(int group) const {
    return four_words<Format>(*this, group);
  }
  GATEFUSE_INLINE uint32_t pair(int offset) const { return read<uint16_t>(offset); }
  GATEFUSE_INLINE uint32_t word(int offset) const { return read<uint32_t>(offset); }
  GATEFUSE_INLINE static float widen(uint32_t half) { return half_to_float(static_cast<uint16_t>(half)); }
  GATEFUSE_INLINE uint32_t byte(int offset) const { return data_[offset]; }
  GATEFUSE_INLINE float half(int offset) const { return half_to_float(read<uint16_t>(offset)); }
  GATEFUSE_INLINE WordCodes bytes(int offset) const { return read<WordCodes>(offset); }
  GATEFUSE_INLINE WordCodes bits(int offset, int to) const {
    return WordCodes::spread(read<uint16_t>(offset), to);
  }

 private:
  template <class Value>
  GATEFUSE_INLINE Value read(int offset) const {
    Value value;
    memcpy(&value, data_ + offset, sizeof(Value));
    return value;
  }

  const uint8_t* data_;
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
