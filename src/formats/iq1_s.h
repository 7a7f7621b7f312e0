// IQ1_S: f16 scale; for each 8 values, the low byte of an entry's number; for each 32 values, 16 bits: the
// top three of its four numbers, a 3-bit multiplier, and the sign of an eighth that is added to the levels
// -1, 0 and 1.
#pragma once

#include "formats/codebooks.h"

namespace gatefuse::formats {

struct IQ1_S : Entrywise<IQ1_S> {
  static constexpr Type type = Type::iq1_s;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 50;
  static constexpr int largest_code = 18;
  static constexpr int zero = 9;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq1;

  // Codes count eighths. `lowered` is 1 where one is subtracted, and else 0.
  template <class Block, class Word>
  GATEFUSE_INLINE static Word shifted(Word entry, int index, Word lowered) {
    return Block::template levels<IQ1_S>(entry, index & 1) | ((lowered - 1U) & 0x02020202U);
  }

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    const int half = index >> 1;
    const auto top = ((block.pair(34 + (group >> 1) * 2) << 8) >> ((group & 1) * 6 + half * 3)) & 0x700U;
    return block.byte(2 + group * 2 + half) | top;
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    return shifted<Block>(entry, index, block.pair(34 + (group >> 1) * 2) >> 15);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return make_scales(block.half(0) * 0.125F, ((block.pair(34 + (group >> 1) * 2) >> 11) & 14U) | 1U);
  }
};

}  // namespace gatefuse::formats
