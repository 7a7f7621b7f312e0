// IQ4_NL: Q4_0's layout, with nibbles that choose among 16 unevenly spaced levels.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct IQ4_NL : Quantized {
  static constexpr Type type = Type::iq4_nl;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 18;
  static constexpr int largest_code = 241;
  static constexpr int zero = 128;

  // The levels are -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89 and 113, plus `zero`.
  template <class Codes>
  GATEFUSE_INLINE static auto levels(const Codes& nibbles) {
    return nibbles.look_up({0x766A5D4F3F2D1801ULL, 0xF1D9C5B5A6998D81ULL});
  }

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return levels(block.bytes(2).field(group * 4, 4, 0));
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(0));
  }
};

}  // namespace gatefuse::formats
