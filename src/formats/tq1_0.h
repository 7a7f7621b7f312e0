// TQ1_0: 52 bytes of digits in base 3, then an f16 scale. A byte is a fraction of 256, whose first digit is
// the most significant. Runs of 32, 16 and 4 bytes hold 5, 5 and 4 digits: first all first ones, then all
// second ones, and so on.
#pragma once

#include "formats/decoder.h"

namespace gatefuse::formats {

struct TQ1_0 : Wordwise<TQ1_0> {
  static constexpr Type type = Type::tq1_0;
  static constexpr int block_values = 256;
  static constexpr int block_bytes = 54;
  static constexpr int largest_code = 2;
  static constexpr int zero = 1;

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const int offset = group < 10 ? (group & 1) * 16 + index * 4 : group < 15 ? 32 + index * 4 : 48;
    const int digit = group < 10 ? group >> 1 : group < 15 ? group - 10 : index;
    return Block::ternary_digits(block.word(offset), digit);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(52));
  }
};

}  // namespace gatefuse::formats
