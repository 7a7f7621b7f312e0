// IQ1_M: for each 8 values, the low byte of the number of an entry of IQ1_S; a nibble for each, with its top
// three bits and the sign of the eighth; four times 16 bits, each with four 3-bit multipliers and a nibble of
// the f16 scale.
#pragma once

#include "formats/iq1_s.h"

namespace gatefuse::formats {

struct IQ1_M : Entrywise<IQ1_M> {
  static constexpr Type type = Type::iq1_m;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 56;
  static constexpr int largest_code = 18;
  static constexpr int zero = 9;
  static constexpr int scale_values = 16;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq1;

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    const int half = index >> 1;
    return block.byte(group * 2 + half) | ((block.byte(32 + group) << (8 - half * 4)) & 0x700U);
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    return IQ1_S::shifted<Block>(entry, index, (block.byte(32 + group) >> (index < 2 ? 3 : 7)) & 1U);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    const auto nibbles = ((block.word(48) >> 12) & 0x000F000FU) | ((block.word(52) >> 4) & 0x0F000F00U);
    const auto multiplier = (block.pair(48 + (group >> 2) * 2) >> ((group & 3) * 3)) & 7U;
    return make_scales(Block::widen(nibbles | (nibbles >> 12)) * 0.125F, 2 * multiplier + 1);
  }
};

}  // namespace gatefuse::formats
