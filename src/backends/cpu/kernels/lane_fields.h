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
  }

  GATEFUSE_INLINE Words byte(int offset) const { return byte_of(word(offset), (offset + lead) % 4); }
  GATEFUSE_INLINE Words pair(int offset) const {
    return (offset + lead) % 4 == 0 ? word(offset) & 0xFFFFU : word(offset) >> 16;
  }
  // Of the word that holds this byte. Those that the formats read whole start at it.
  GATEFUSE_INLINE Words word(int offset) const { return words_[(offset + lead) / 4]; }
  GATEFUSE_INLINE Floats half(int offset) const { return widen(pair(offset)); }
  GATEFUSE_INLINE static Floats widen(Words halves) { return widen_low_halves(halves); }

  template <class Same>
  GATEFUSE_INLINE LaneCodes words(int group) const {
    return LaneCodes::by_words<Same>(*this, group);
  }

  // The compiler gathers an entry of two parts only once.
  template <class Codebook>
  GATEFUSE_INLINE static Words entry(Words index, int part) {
    const Words entries = gather(formats::host_table<Codebook, formats::TableForm::bytes>.words, index);
    if constexpr (Codebook::entry_values == 4) return entries;
    return look_up_bytes((entries >> (4 * part)) & 0x0F0F0F0FU, {Codebook::levels, 0});
  }

  GATEFUSE_INLINE static Words with_signs(Words magnitudes, Words bits, int part, uint8_t zero) {
    const auto own_bits = reinterpret_cast<Bytes>(low_byte_four_times(bits) & (0x08040201U << (4 * part)));
    const auto bytes = reinterpret_cast<Bytes>(magnitudes);
    return reinterpret_cast<Words>(own_bits == 0 ? zero + bytes : zero - bytes);
  }

 private:
  // The bytes before the first whole word, counted from the block's end.
  static constexpr int lead = Format::block_bytes % 4;
  static_assert(lead % 2 == 0);

  Words words_[(Format::block_bytes + lead) / 4];
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
