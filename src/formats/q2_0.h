// Q2_0: f16 scale, then 2-bit codes in order, four to a byte.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q2_0 : Wordwise<Q2_0> {
  static constexpr Type type = Type::q2_0;
  static constexpr int block_values = 64;
  static constexpr int block_bytes = 18;
  static constexpr int largest_code = 3;
  static constexpr int zero = 1;

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const auto byte = block.byte(2 + group * 4 + index);
    const auto nibbles = byte | (byte << 12);
    return (nibbles | (nibbles << 6)) & 0x03030303U;
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(0));
  }
};

}  // namespace gatefuse::formats
