// IQ2_S: f16 scale; for each 8 values, the low byte of an entry's number; as many bytes of signs; the
// numbers' top two bits; IQ2_XS's multipliers.
#pragma once

#include "formats/iq2_xs.h"

namespace gatefuse::formats {

struct IQ2_S : Entrywise<IQ2_S> {
  static constexpr Type type = Type::iq2_s;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 82;
  static constexpr int largest_code = 86;
  static constexpr int zero = 43;
  static constexpr int scale_values = 16;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq2S;

  template <class Block>
  GATEFUSE_INLINE static auto number(const Block& block, int group, int index) {
    const auto top = (block.byte(66 + (group >> 1)) << (8 - (group & 1) * 4 - index)) & 0x300U;
    return block.byte(2 + group * 2 + (index >> 1)) | top;
  }

  template <class Block, class Word>
  GATEFUSE_INLINE static Word word(const Block& block, int group, int index, Word entry) {
    return Block::template signed_levels<IQ2_S>(entry, index & 1, block.pair(34 + group * 2), index >> 1);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return IQ2_XS::scales_at(block, 74, group);
  }
};

}  // namespace gatefuse::formats
