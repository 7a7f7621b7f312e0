// Q4_1: f16 scale, an f16 that is added to every value, then Q4_0's nibbles.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q4_1 : Quantized {
  static constexpr Type type = Type::q4_1;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 20;
  static constexpr int largest_code = 15;
  static constexpr int zero = 0;
  static constexpr bool has_minimum = true;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return block.bytes(4).field(group * 4, 4, 0);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    const auto one = decltype(block.byte(0)){} + 1U;
    return make_scales(block.half(0), one, -block.half(2), one);
  }
};

}  // namespace gatefuse::formats
