// IQ3_XXS: f16 scale; 64 bytes that choose entries of 4 magnitudes; for each 32 values, IQ2_XXS's word of
// signs and a multiplier.
#pragma once

#include "formats/iq2_xxs.h"

namespace gatefuse::formats {

struct IQ3_XXS : Wordwise<IQ3_XXS> {
  static constexpr Type type = Type::iq3_xxs;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 98;
  static constexpr int largest_code = 124;
  static constexpr int zero = 62;
  static constexpr int fraction_bits = 2;
  using Codebook = codebooks::Iq3Xxs;

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const auto signs = IQ2_XXS::signs(block.word(66 + (group >> 1) * 4), group) >> ((index & 2) * 8);
    return Block::with_signs(Block::template entry<Codebook>(block.byte(2 + group * 4 + index), 0), signs,
                             index & 1, zero);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return make_scales(block.half(0) * 0.25F, (block.word(66 + (group >> 1) * 4) >> 27) | 1U);
  }
};

}  // namespace gatefuse::formats
