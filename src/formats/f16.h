// F16: IEEE half precision.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct F16 : Floating {
  using Bits = uint16_t;
  static constexpr Type type = Type::f16;
  static constexpr int block_bytes = 2;
  static constexpr bool wide_range = false;

  GATEFUSE_INLINE static float to_float(Bits bits) { return half_to_float(bits); }
};

}  // namespace gatefuse::formats
