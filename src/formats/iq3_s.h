// IQ3_S: f16 scale; for each 4 values, the low byte of an entry's number; 8 bytes of the numbers' ninth bits;
// 32 bytes of signs; a 4-bit multiplier for each 32 values.
#pragma once

#include "formats/codebooks.h"

namespace gatefuse::formats {

struct IQ3_S : Entrywise<IQ3_S> {
  static constexpr Type type = Type::iq3_s;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 110;
  static constexpr int largest_code = 31;
  static constexpr int zero = 16;
  using Codebook = codebooks::Iq3S;

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    const auto top = (block.byte(66 + (group >> 1)) << (8 - (group & 1) * 4 - index)) & 0x100U;
    return block.byte(2 + group * 4 + index) | top;
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    return Block::template signed_levels<IQ3_S>(entry, index & 1, block.pair(74 + group * 2), index >> 1);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    const auto nibble = (block.byte(106 + (group >> 2)) >> ((group & 2) * 2)) & 15U;
    return make_scales(block.half(0), 2 * nibble + 1);
  }
};

}  // namespace gatefuse::formats
