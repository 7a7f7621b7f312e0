// BF16: the upper half of an IEEE single.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct BF16 : Floating {
  using Bits = uint16_t;
  static constexpr Type type = Type::bf16;
  static constexpr int block_bytes = 2;
  static constexpr bool wide_range = true;

  GATEFUSE_INLINE static float to_float(Bits bits) { return bfloat_to_float(bits); }
};

}  // namespace gatefuse::formats
