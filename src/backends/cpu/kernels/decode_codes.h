// Decodes whole blocks of a quantized row to floats.
#pragma once

#include "backends/cpu/kernels/vectors.h"
#include "formats/plain_block.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// The codes of a run are laid out as bytes first, so that they can be widened a vector at a time. It gives
// the bits of formats::decode_group, since each product is exact.
template <class Format>
void decode_codes(const std::byte* row, int64_t first, int64_t count, float* __restrict values) {
  constexpr int block_groups = Format::block_values / formats::group_values;
  constexpr int run_groups = 16;
  static_assert(run_groups % block_groups == 0);
  const auto* bytes =
      reinterpret_cast<const uint8_t*>(row) + first / Format::block_values * Format::block_bytes;
  for (int64_t left = count / formats::group_values; left > 0; left -= run_groups) {
    const auto groups = static_cast<int>(lesser<int64_t>(left, run_groups));
    uint8_t codes[run_groups][formats::group_values];
    float factors[run_groups];
    float minima[run_groups];
    for (int start = 0; start < groups; start += block_groups, bytes += Format::block_bytes) {
      const formats::PlainBlock block(bytes);
      for (int group = 0; group < block_groups; ++group) {
        const formats::Scales scales = Format::scales(block, group);
        save(Format::codes(block, group), codes[start + group]);
        factors[start + group] = scales.scale * static_cast<float>(scales.multiplier);
        minima[start + group] = scales.minimum * static_cast<float>(scales.minimum_multiplier);
      }
    }
    for (int group = 0; group < groups; ++group, values += formats::group_values) {
#pragma GCC unroll 1
      for (int i = 0; i < formats::group_values; ++i)
        values[i] = factors[group] * static_cast<float>(codes[group][i] - Format::zero) - minima[group];
    }
  }
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
