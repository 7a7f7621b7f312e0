// Q4_0: f16 scale, 16 bytes whose low nibbles are the first 16 values.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q4_0 : Quantized {
  static constexpr Type type = Type::q4_0;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 18;
  static constexpr int largest_code = 15;
  static constexpr int zero = 8;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return block.bytes(2).field(group * 4, 4, 0);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(0));
  }
};

}  // namespace gatefuse::formats
