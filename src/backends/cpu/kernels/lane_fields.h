// The decoder interface over `lanes` rows at once, for a format with a codebook. Its decoder reads many small
// fields, so the whole block is transposed first.
#pragma once

#include "backends/cpu/kernels/lane_block.h"
#include "formats/codebook_tables.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
class LaneFields {
 public:
  GATEFUSE_INLINE LaneFields(const uint8_t* const* rows, int64_t start) {
    if constexpr (lead != 0) {
      load_transposed(rows, start, words_);
      words_[0] <<= 8 * lead;
    }
#pragma GCC unroll 8
    for (int offset = lead; offset < Format::block_bytes; offset += 16) {
      const int inside = lesser(offset, Format::block_bytes - 16);
      load_transposed(rows, start + inside, words_ + (inside + lead) / 4);
    }
    // All at once, since a lookup that waits for the vector unit to give it a number holds up the next ones.
#pragma GCC unroll 64
    for (int word = 0; word < Format::block_values / 4; word += entry_words)
      numbers_[word / entry_words] = Format::number(*this, word / 4, word % 4);
    asm("" : "+m"(numbers_));
  }

  GATEFUSE_INLINE Words byte(int offset) const { return byte_of(word(offset), (offset + lead) % 4); }
  GATEFUSE_INLINE Words pair(int offset) const {
    return (offset + lead) % 4 == 0 ? word(offset) & 0xFFFFU : word(offset) >> 16;
  }
  // Of the word that holds this byte. Those that the formats read whole start at it.
  GATEFUSE_INLINE Words word(int offset) const { return words_[(offset + lead) / 4]; }
  GATEFUSE_INLINE Floats half(int offset) const { return widen(pair(offset)); }
  GATEFUSE_INLINE static Floats widen(Words halves) { return widen_low_halves(halves); }

  GATEFUSE_INLINE static LaneCodes join(Words first, Words second, Words third, Words fourth) {
    return {{first, second, third, fourth}};
  }

  template <class Same>
  GATEFUSE_INLINE static Words entry(const LaneFields& block, int group, int index) {
    return gather(formats::host_table<typename Same::Codebook, formats::TableForm::bytes>.words,
                  block.numbers_[(group * 4 + index) / entry_words]);
  }

  template <class Same>
  GATEFUSE_INLINE static Words levels(Words entry, int part) {
    return look_up_bytes((entry >> (4 * part)) & 0x0F0F0F0FU, {Same::Codebook::levels, 0});
  }

  template <class Same>
  GATEFUSE_INLINE static Words signed_levels(Words entry, int part, Words signs, int byte) {
    const auto positive = reinterpret_cast<Words>(own_bits(signs, byte, part) == 0);
    if constexpr (Format::Codebook::entry_values == 8) {
      // A positive value's number is inverted, and finds its level at the table's other end.
      constexpr uint64_t zeros = Format::zero * 0x0101010101010101U;
      constexpr formats::CodeTable table{zeros - Format::Codebook::levels,
                                         __builtin_bswap64(zeros + Format::Codebook::levels)};
      return look_up_bytes(((entry >> (4 * part)) ^ positive) & 0x0F0F0F0FU, table);
    } else {
      return reinterpret_cast<Words>(uint8_t{Format::zero} + reinterpret_cast<Bytes>(positive) -
                                     reinterpret_cast<Bytes>(entry ^ positive));
    }
  }

 private:
  // The bytes before the first whole word, counted from the block's end.
  static constexpr int lead = Format::block_bytes % 4;
  static_assert(lead % 2 == 0);

  static constexpr int entry_words = Format::Codebook::entry_values / 4;

  Words numbers_[Format::block_values / 4 / entry_words];
  Words words_[(Format::block_bytes + lead) / 4];
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
