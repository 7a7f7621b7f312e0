// IQ2_S: f16 scale; for each 8 values, the low byte of an entry's number; as many bytes of signs; the
// numbers' top two bits; IQ2_XS's multipliers.
#pragma once

#include "formats/iq2_xs.h"

namespace gatefuse::formats {

struct IQ2_S : Wordwise<IQ2_S> {
  static constexpr Type type = Type::iq2_s;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 82;
  static constexpr int largest_code = 86;
  static constexpr int zero = 43;
  static constexpr int scale_values = 16;
  static constexpr int fraction_bits = 3;
  using Codebook = codebooks::Iq2S;

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const int half = index >> 1;
    const auto top = (block.byte(66 + (group >> 1)) << (8 - (group & 1) * 4 - half * 2)) & 0x300U;
    const auto entry = block.byte(2 + group * 2 + half) | top;
    return Block::with_signs(Block::template entry<Codebook>(entry, index & 1),
                             block.pair(34 + group * 2) >> (half * 8), index & 1, zero);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return IQ2_XS::scales_at(block, 74, group);
  }
};

}  // namespace gatefuse::formats
