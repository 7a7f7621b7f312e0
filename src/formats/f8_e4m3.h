// F8_E4M3: an 8-bit float with 4 bits of exponent and no infinities. A file also has a scale for the whole
// matrix, which is a tensor of its own.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct F8_E4M3 : Floating {
  using Bits = uint8_t;
  static constexpr Type type = Type::f8_e4m3;
  static constexpr int block_bytes = 1;
  static constexpr bool wide_range = false;
  static constexpr float half_unit = 256;

  // From values in the high bytes of shorts to f16s, which count in `half_unit`. The sum carries only for
  // NaN.
  template <class Word>
  GATEFUSE_INLINE static Word as_halves(Word high_bytes) {
    const Word magnitudes = (high_bytes >> 1) & 0x3F803F80U;
    return magnitudes | (high_bytes & 0x80008000U) | ((magnitudes + 0x00800080U) & 0x40004000U);
  }

  GATEFUSE_INLINE static float to_float(Bits bits) {
    return half_to_float(static_cast<uint16_t>(as_halves(uint32_t{bits} << 8))) * half_unit;
  }
};

}  // namespace gatefuse::formats
