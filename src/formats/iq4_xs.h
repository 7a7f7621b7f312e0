// IQ4_XS: f16 scale; the top two bits, then the low nibbles, of eight multipliers offset by 32; eight runs of
// IQ4_NL's nibbles.
#pragma once

#include "formats/iq4_nl.h"

namespace gatefuse::formats {

struct IQ4_XS : Quantized {
  static constexpr Type type = Type::iq4_xs;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 136;
  static constexpr int largest_code = 241;
  static constexpr int zero = 128;

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return IQ4_NL::levels(block.bytes(8 + (group >> 1) * 16).field((group & 1) * 4, 4, 0));
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    const auto low = (block.byte(4 + (group >> 2)) >> ((group & 2) * 2)) & 15U;
    const auto high = (block.byte(2 + (group >> 3)) >> (group & 6)) & 3U;
    return make_scales(block.half(0), (low | (high << 4)) - 32U);
  }
};

}  // namespace gatefuse::formats
