// Q4_K: f16 scale, f16 minimum, 12 bytes of 6-bit multipliers, 128 bytes of 4-bit codes.
// Each run of 32 bytes holds 64 values: 32 in the low nibbles, then 32 in the high ones.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct Q4_K : Quantized {
  static constexpr Type type = Type::q4_k;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 144;
  static constexpr int largest_code = 15;
  static constexpr int zero = 0;
  static constexpr bool has_minimum = true;

  template <class Block>
  GATEFUSE_INLINE static auto nibbles(const Block& block, int offset, int group) {
    return block.bytes(offset + (group >> 2) * 32 + (group & 1) * 16).field((group & 2) * 2, 4, 0);
  }

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return nibbles(block, 16, group);
  }

  // The first four pairs of multipliers have a byte each. The last four keep their low nibbles in the
  // last four bytes, and their top two bits above the first four pairs.
  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    const int index = (group >> 1) & 3;
    const auto first = block.byte(4 + index);
    const auto second = block.byte(8 + index);
    const auto low = block.byte(12 + index);
    const auto multiplier = group < 8 ? first & 63U : (low & 15U) | (first >> 6 << 4);
    const auto minimum_multiplier = group < 8 ? second & 63U : (low >> 4) | (second >> 6 << 4);
    return make_scales(block.half(0), multiplier, block.half(2), minimum_multiplier);
  }
};

}  // namespace gatefuse::formats
