// Q5_0: f16 scale, 32 fifth bits, 16 bytes whose low nibbles are the first 16 values.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q5_0 : Quantized {
  static constexpr Type type = Type::q5_0;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 22;
  static constexpr int largest_code = 31;
  static constexpr int zero = 16;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return block.bytes(6).field(group * 4, 4, 0) | block.bits(2 + group * 2, 4);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(0));
  }
};

}  // namespace gatefuse::formats
