// Chooses a token from a row of logits.
#pragma once

#include <cstdint>
#include <span>

#include "ops/checker.h"

namespace gatefuse::decoder {

// top_k, top_p and min_p cut the candidates down in that order, before the temperature applies.
struct Sampling {
  float temperature = 0;  // 0 takes the most likely token, and of several the lowest
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;

  void check(const Checker& checker) const;
};

// Whether none is NaN, and the largest is finite.
bool are_usable(std::span<const float> logits);

// The draw depends on the seed and the position alone, so a sampler has no state to save. Gives -1 for logits
// that are not usable.
int32_t sample(std::span<const float> logits, const Sampling& sampling, int64_t position);

}  // namespace gatefuse::decoder
