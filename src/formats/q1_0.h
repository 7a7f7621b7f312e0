// Q1_0: f16 scale, then a bit for each value, which is 1 for plus the scale and 0 for minus it.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q1_0 : Quantized {
  static constexpr Type type = Type::q1_0;
  static constexpr int block_values = 128;
  static constexpr int block_bytes = 18;
  static constexpr int largest_code = 2;
  static constexpr int zero = 1;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return block.bits(2 + group * 2, 1);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(0));
  }
};

}  // namespace gatefuse::formats
