// NVFP4: for each of four groups, a scale as an E4M3 float without a sign; then for each, 8 bytes of MXFP4's
// floats, low nibbles first. A file also has a scale for the whole matrix, which is a tensor of its own.
#pragma once

#include "formats/mxfp4.h"

namespace gatefuse::formats {

struct NVFP4 : Wordwise<NVFP4> {
  static constexpr Type type = Type::nvfp4;
  static constexpr int block_values = 64;
  static constexpr int block_bytes = 36;
  static constexpr int largest_code = 24;
  static constexpr int zero = 12;
  static constexpr int scale_values = 16;
  static constexpr bool float_scales = true;

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const auto nibbles = (block.word(4 + group * 8 + (index & 1) * 4) >> ((index & 2) * 2)) & 0x0F0F0F0FU;
    return MXFP4::levels(Block::join(nibbles, nibbles, nibbles, nibbles)).words[0];
  }

  // Halved, since the levels are doubled. As in GGUF's own decoder, the NaN 127 is read as 0.
  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int group) {
    using Real = decltype(block.half(0));
    const auto byte = block.byte(group);
    const auto bits = ((byte & 127U) << 20) + (119U << 23);
    const Real normal = bit_cast<Real>(bits);
    const Real scale = (byte & 0x78U) == 0U ? normal + normal - 0x1p-7F : normal;
    return make_scales(byte == 127U ? Real{} : scale);
  }
};

}  // namespace gatefuse::formats
