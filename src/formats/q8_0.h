// Q8_0: f16 scale, 32 signed bytes.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q8_0 : Quantized {
  static constexpr Type type = Type::q8_0;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 34;
  static constexpr int largest_code = 255;
  static constexpr int zero = 128;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return block.bytes(2 + group * 16).flip_sign();
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(0));
  }
};

}  // namespace gatefuse::formats
