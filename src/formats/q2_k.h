// Q2_K: 16 bytes of 4-bit multipliers, the minimum's in the high nibble; 64 bytes of 2-bit codes; f16 scale;
// f16 minimum. Each run of 32 bytes holds 128 values, the first 32 in the lowest bits.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q2_K : Quantized {
  static constexpr Type type = Type::q2_k;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 84;
  static constexpr int largest_code = 3;
  static constexpr int zero = 0;
  static constexpr bool has_minimum = true;
  static constexpr int scale_values = 16;

  template <class Block>
  GATEFUSE_INLINE static auto bit_pairs(const Block& block, int offset, int group) {
    return block.bytes(offset + (group >> 3) * 32 + (group & 1) * 16).field(group & 6, 2, 0);
  }

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return bit_pairs(block, 16, group);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    const auto both = block.byte(group);
    return make_scales(block.half(80), both & 15U, block.half(82), both >> 4);
  }
};

}  // namespace gatefuse::formats
