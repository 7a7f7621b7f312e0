// Q6_K: 128 bytes of low nibbles, 64 bytes of high bit pairs, 16 signed multipliers, f16 scale.
// Each half of the block has 64 bytes of nibbles, low ones first, and 32 bytes of pairs.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q6_K : Quantized {
  static constexpr Type type = Type::q6_k;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 210;
  static constexpr int largest_code = 63;
  static constexpr int zero = 32;
  static constexpr int scale_values = 16;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    const int half = group >> 3;
    return block.bytes(half * 64 + (group & 3) * 16).field(group & 4, 4, 0) |
           block.bytes(128 + half * 32 + (group & 1) * 16).field(group & 6, 2, 4);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return make_scales(block.half(208), (block.byte(192 + group) ^ 128U) - 128U);
  }
};

}  // namespace gatefuse::formats
