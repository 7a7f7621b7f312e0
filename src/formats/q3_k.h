// Q3_K: 32 bytes of third bits, laid out as Q5_K's fifth; Q2_K's 64 bytes of codes; 12 bytes of 6-bit
// multipliers, offset by 32; f16 scale.
#pragma once

#include "formats/q2_k.h"

namespace gatefuse::formats {

struct Q3_K : Quantized {
  static constexpr Type type = Type::q3_k;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 110;
  static constexpr int largest_code = 7;
  static constexpr int zero = 4;
  static constexpr int scale_values = 16;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return Q2_K::bit_pairs(block, 32, group) | block.bytes((group & 1) * 16).field(group >> 1, 1, 2);
  }

  // Eight bytes hold the multipliers' low nibbles, and four their top two bits.
  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    const auto low = (block.byte(96 + (group & 7)) >> (group >> 3 << 2)) & 15U;
    const auto high = (block.byte(104 + (group & 3)) >> (group >> 2 << 1)) & 3U;
    return make_scales(block.half(108), (low | (high << 4)) - 32U);
  }
};

}  // namespace gatefuse::formats
