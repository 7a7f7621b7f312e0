// IQ2_XS: f16 scale; for each 8 values, 9 bits that choose an entry of magnitudes and IQ2_XXS's 7 sign bits;
// a 4-bit multiplier for each group.
#pragma once

#include "formats/iq2_xxs.h"

namespace gatefuse::formats {

struct IQ2_XS : Entrywise<IQ2_XS> {
  static constexpr Type type = Type::iq2_xs;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 74;
  static constexpr int largest_code = 86;
  static constexpr int zero = 43;
  static constexpr int scale_values = 16;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq2Xs;

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    return (block.word(2 + group * 4) >> ((index & 2) * 8)) & 511U;
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    const auto signs = IQ2_XXS::with_parities((block.word(2 + group * 4) >> 9) & 0x007F007FU);
    return Block::template signed_levels<IQ2_XS>(entry, index & 1, signs, index & 2);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales_at(const Block& block, int offset, int group) {
    const auto nibble = (block.byte(offset + (group >> 1)) >> ((group & 1) * 4)) & 15U;
    return make_scales(block.half(0) * 0.125F, 2 * nibble + 1);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return scales_at(block, 66, group);
  }
};

}  // namespace gatefuse::formats
