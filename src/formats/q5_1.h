// Q5_1: Q4_1's scale and offset, then Q5_0's fifth bits and nibbles.
#pragma once

#include "formats/q4_1.h"

namespace gatefuse::formats {

struct Q5_1 : Quantized {
  static constexpr Type type = Type::q5_1;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 24;
  static constexpr int largest_code = 31;
  static constexpr int zero = 0;
  static constexpr bool has_minimum = true;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return block.bytes(8).field(group * 4, 4, 0) | block.bits(4 + group * 2, 4);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return Q4_1::scales(block, group);
  }
};

}  // namespace gatefuse::formats
