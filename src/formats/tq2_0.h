// TQ2_0: Q2_K's 64 bytes of 2-bit codes, then an f16 scale.
#pragma once

#include "formats/q2_k.h"

namespace gatefuse::formats {

struct TQ2_0 : Quantized {
  static constexpr Type type = Type::tq2_0;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 66;
  static constexpr int largest_code = 3;
  static constexpr int zero = 1;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return Q2_K::bit_pairs(block, 0, group);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(64));
  }
};

}  // namespace gatefuse::formats
