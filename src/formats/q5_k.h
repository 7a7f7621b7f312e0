// Q5_K: Q4_K's 16 bytes of scales, 32 bytes of fifth bits, then Q4_K's 128 bytes of nibbles.
// Bit n of the fifth-bit bytes belongs to the nth run of 32 values.
#pragma once

#include "formats/q4_k.h"

namespace gatefuse::formats {

struct Q5_K : Quantized {
  static constexpr Type type = Type::q5_k;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 176;
  static constexpr int largest_code = 31;
  static constexpr int zero = 0;
  static constexpr bool has_minimum = true;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return Q4_K::nibbles(block, 48, group) | block.bytes(16 + (group & 1) * 16).field(group >> 1, 1, 4);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    return Q4_K::scales(block, group);
  }
};

}  // namespace gatefuse::formats
