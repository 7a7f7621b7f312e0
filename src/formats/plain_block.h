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
  GATEFUSE_INLINE static WordCodes join(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) {
    return {{first, second, third, fourth}};
  }

  GATEFUSE_INLINE static uint32_t ternary_digits(uint32_t bytes, int place) {
    constexpr uint64_t powers = level_bytes({1, 3, 9, 27, 81});
    const auto power = static_cast<uint32_t>(powers >> (place * 8)) & 255U;
    const uint32_t even = (((bytes & 0x00FF00FFU) * power) & 0x00FF00FFU) * 3U;
    const uint32_t odd = ((((bytes >> 8) & 0x00FF00FFU) * power) & 0x00FF00FFU) * 3U;
    return ((even >> 8) & 0x00030003U) | (odd & 0x03000300U);
  }

  // In the form `words`.
  template <class Format, class Block>
  GATEFUSE_INLINE static uint32_t entry(const Block& block, int group, int index) {
    const uint32_t number = Format::number(block, group, index);
#ifdef __CUDA_ARCH__
    return __ldg(device_table<typename Format::Codebook>.words + number);  // or each half would be a load
#else
    return host_table<typename Format::Codebook, TableForm::words>.words[number];
#endif
  }

  template <class Format>
  GATEFUSE_INLINE static uint32_t levels(uint32_t entry, int part) {
    static_assert(Format::Codebook::entry_values == 8);
    return select_bytes(Format::Codebook::levels, entry >> 16 * part);
  }

  template <class Format>
  GATEFUSE_INLINE static uint32_t signed_levels(uint32_t entry, int part, uint32_t word, int byte) {
    const uint32_t signs = word >> 8 * byte;
    using Codebook = typename Format::Codebook;
    constexpr uint32_t zeros = Format::zero * 0x01010101U;
    if constexpr (Codebook::entry_values == 8) {
      // There are three levels, so a selector's third bit is free for the sign. The products put bit i at 4i
      // + 2.
      constexpr auto magnitudes = static_cast<uint32_t>(Codebook::levels);
      constexpr uint64_t table = (zeros + magnitudes) | uint64_t{zeros - magnitudes} << 32;
      const uint32_t even = ((signs & 0x55U) * 0x00104104U) & 0x04040404U;
      const uint32_t odd = ((signs & 0xAAU) * 0x00820820U) & 0x40404040U;
      return select_bytes(table, (entry | even | odd) >> 16 * part);
    } else {
      // Each of the four bits goes to the top of a byte, and from there to all of it.
      const uint32_t negative = spread_tops((signs & 15U << 4 * part) * (0x10204080U >> 4 * part));
      static_assert(Format::zero == level_limit<Codebook>);
      return entry - 2 * (entry & negative & ~zeros);
    }
  }

 private:
  // The bytes of the table that four nibbles below 8 name.
  GATEFUSE_INLINE static uint32_t select_bytes(uint64_t table, uint32_t nibbles) {
    uint32_t bytes = 0;
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(bytes)
        : "r"(static_cast<uint32_t>(table)), "r"(static_cast<uint32_t>(table >> 32)), "r"(nibbles));
#else
    for (int i = 0; i < 4; ++i)
      bytes |= static_cast<uint32_t>(table >> (nibbles >> 4 * i & 7U) * 8 & 255) << 8 * i;
#endif
    return bytes;
  }

  GATEFUSE_INLINE static uint32_t spread_tops(uint32_t bytes) {
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %0, 0, 0xBA98;" : "+r"(bytes));
    return bytes;
#else
    return (bytes >> 7 & 0x01010101U) * 255;
#endif
  }
};

// Assumes no alignment.
class PlainBlock : public WordReader {
 public:
  GATEFUSE_INLINE explicit PlainBlock(const uint8_t* data) : data_(data) {}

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
