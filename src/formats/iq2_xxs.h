// IQ2_XXS: f16 scale, then 8 bytes for each 32 values. Four choose entries of 8 magnitudes. The others are a
// word of 7 sign bits for each entry, and then a 4-bit multiplier.
#pragma once

#include "formats/codebooks.h"

namespace gatefuse::formats {

struct IQ2_XXS : Entrywise<IQ2_XXS> {
  static constexpr Type type = Type::iq2_xxs;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 66;
  static constexpr int largest_code = 86;
  static constexpr int zero = 43;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq2Xxs;

  // Of fields of 7 bits, one to a byte: an eighth above each, which makes its count of ones even.
  template <class Word>
  GATEFUSE_INLINE static Word with_parities(Word fields) {
    Word sums = fields ^ (fields << 1);
    sums ^= sums << 2;
    sums ^= sums << 4;
    return fields | (sums & 0x80808080U);
  }

  // A byte of signs for each 8 values, from the word that 32 share.
  template <class Word>
  GATEFUSE_INLINE static Word signs(Word shared) {
    const Word halves = (shared & 0x3FFFU) | ((shared << 2) & 0x3FFF0000U);
    return with_parities(halves + (halves & 0x3F803F80U));
  }

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    return block.byte(2 + (group >> 1) * 8 + (group & 1) * 2 + (index >> 1));
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    const auto own = signs(block.word(6 + (group >> 1) * 8));
    return Block::template signed_levels<IQ2_XXS>(entry, index & 1, own, (group & 1) * 2 + (index >> 1));
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return make_scales(block.half(0) * 0.125F, (block.word(6 + (group >> 1) * 8) >> 27) | 1U);
  }
};

}  // namespace gatefuse::formats
