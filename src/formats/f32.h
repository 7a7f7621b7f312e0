// F32: IEEE single precision.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct F32 : Floating {
  using Bits = float;
  static constexpr Type type = Type::f32;
  static constexpr int block_bytes = 4;
  static constexpr bool wide_range = true;

  GATEFUSE_INLINE static float to_float(Bits bits) { return bits; }
};

}  // namespace gatefuse::formats
