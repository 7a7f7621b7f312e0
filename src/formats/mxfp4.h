// MXFP4: a power-of-two scale as a biased exponent, then 16 bytes of E2M1 floats, low nibbles first.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct MXFP4 : Quantized {
  static constexpr Type type = Type::mxfp4;
  static constexpr int block_values = 32;
  static constexpr int block_bytes = 17;
  static constexpr int largest_code = 24;
  static constexpr int zero = 12;
  static constexpr bool wide_range = true;

  // Doubled, E2M1's values are the integers ±{0, 1, 2, 3, 4, 6, 8, 12}; the table adds `zero`.
  template <class Codes>
  GATEFUSE_INLINE static auto levels(const Codes& nibbles) {
    return nibbles.look_up({0x181412100F0E0D0CULL, 0x00040608090A0B0CULL});
  }

  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return levels(block.bytes(1).field(group * 4, 4, 0));
  }

  static constexpr uint32_t magnitude_bits = 0x77777777U;

  // 0 only for the 16 bytes of a block of zeros. Its scale may be anything, so that must not set a range or
  // meet an offset.
  template <class Bytes>
  GATEFUSE_INLINE static auto magnitudes(const Bytes& bytes) {
    return (bytes.words[0] | bytes.words[1] | bytes.words[2] | bytes.words[3]) & magnitude_bits;
  }

  // 2^(exponent - 128), which undoes the doubling. As in GGUF's own decoder, 255 is a number and not NaN.
  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    const auto exponent = block.byte(0);
    const auto bits = exponent < 2U ? (exponent + 1U) << 21 : (exponent - 1U) << 23;
    return make_scales(bit_cast<decltype(block.half(0))>(bits));
  }
};

}  // namespace gatefuse::formats
