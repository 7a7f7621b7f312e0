// The step of an integer loop with nothing around it, which shows the peak rate.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// Repeats sums = step(sums, codes, inputs), and returns the count of operations.
template <class Step>
GATEFUSE_INLINE int64_t repeat_step(int rounds, const Step& step) {
  constexpr int chains = 12;
  Words codes{};
  Words inputs{};
  Words sums[chains] = {};
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
    for (Words& sum : sums) {
      pin(codes);
      pin(inputs);
      sum = step(sum, codes, inputs);
      pin(sum);
    }
  }
  Words all{};
#pragma GCC unroll 16
  for (const Words& sum : sums) all ^= sum;
  [[maybe_unused]] const volatile uint32_t kept = all[0];
  return int64_t{rounds} * chains * 2 * int64_t{sizeof(Words)};
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
