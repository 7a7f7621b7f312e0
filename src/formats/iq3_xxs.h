// IQ3_XXS: f16 scale; 64 bytes that choose entries of 4 magnitudes; for each 32 values, IQ2_XXS's word of
// signs and a multiplier.
#pragma once

#include "formats/iq2_xxs.h"

namespace gatefuse::formats {

struct IQ3_XXS : Entrywise<IQ3_XXS> {
  static constexpr Type type = Type::iq3_xxs;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 98;
  static constexpr int largest_code = 126;
  static constexpr int zero = 64;
  static constexpr int fraction_bits = 2;
  using Codebook = codebooks::Iq3Xxs;

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    return block.byte(2 + group * 4 + index);
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    const auto signs = IQ2_XXS::signs(block.word(66 + (group >> 1) * 4));
    return Block::template signed_levels<IQ3_XXS>(entry, index & 1, signs, (group & 1) * 2 + (index >> 1));
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return make_scales(block.half(0) * 0.25F, (block.word(66 + (group >> 1) * 4) >> 27) | 1U);
  }
};

}  // namespace gatefuse::formats
