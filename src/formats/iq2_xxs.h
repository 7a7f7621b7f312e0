// IQ2_XXS: f16 scale, then 8 bytes for each 32 values. Four choose entries of 8 magnitudes. The others are a
// word of 7 sign bits for each entry, and then a 4-bit multiplier.
#pragma once

#include "formats/codebooks.h"

namespace gatefuse::formats {

struct IQ2_XXS : Wordwise<IQ2_XXS> {
  static constexpr Type type = Type::iq2_xxs;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 66;
  static constexpr int largest_code = 86;
  static constexpr int zero = 43;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq2Xxs;

  // Of two fields of 7 bits, at bits 0 and 16: an eighth above each, which makes its count of ones even.
  template <class Word>
  GATEFUSE_INLINE static Word with_parities(Word fields) {
    Word sums = fields ^ (fields << 1);
    sums ^= sums << 2;
    sums ^= sums << 4;
    return fields | (sums & 0x00800080U);
  }

  // The signs of a group's halves at bits 0 and 16, from the word that its 32 values share.
  template <class Word>
  GATEFUSE_INLINE static Word signs(Word shared, int group) {
    const Word own = shared >> ((group & 1) * 14);
    return with_parities((own & 0x7FU) | ((own << 9) & 0x7F0000U));
  }

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const int start = 2 + (group >> 1) * 8;
    const auto entry = block.byte(start + (group & 1) * 2 + (index >> 1));
    return Block::with_signs(Block::template entry<Codebook>(entry, index & 1),
                             signs(block.word(start + 4), group) >> ((index & 2) * 8), index & 1, zero);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return make_scales(block.half(0) * 0.125F, (block.word(6 + (group >> 1) * 8) >> 27) | 1U);
  }
};

}  // namespace gatefuse::formats
