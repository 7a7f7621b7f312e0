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
  static constexpr uint64_t powers = level_bytes({1, 3, 9, 27, 81});

  template <class Block>
  GATEFUSE_INLINE static auto word(const Block& block, int group, int index) {
    const int offset = group < 10 ? (group & 1) * 16 + index * 4 : group < 15 ? 32 + index * 4 : 48;
    const int digit = group < 10 ? group >> 1 : group < 15 ? group - 10 : index;
    const auto power = static_cast<uint32_t>(powers >> (digit * 8)) & 255U;
    const auto bytes = block.word(offset);
    const auto even = (((bytes & 0x00FF00FFU) * power) & 0x00FF00FFU) * 3U;
    const auto odd = ((((bytes >> 8) & 0x00FF00FFU) * power) & 0x00FF00FFU) * 3U;
    return ((even >> 8) & 0x00030003U) | (odd & 0x03000300U);
  }

  template <class Block>
  GATEFUSE_INLINE static auto scales(const Block& block, int /*group*/) {
    return make_scales(block.half(52));
  }
};

}  // namespace gatefuse::formats
