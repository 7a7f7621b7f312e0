// What Sample asks of an instruction set. Each call serves one tile of a row's logits.
#pragma once

#include "ops/sample_rules.h"

namespace gatefuse::cpu {

inline constexpr int tile_tokens = 256;

// A row's entries in the tables, each null if it has none.
struct Adjustments {
  const float* bias;
  const uint32_t* mask;
  const int32_t* counts;
  sampling::Penalties penalties;
};

// The tokens from `floor` up race with the score (logit - peak) scale + noise.
struct Race {
  sampling::NoiseKey key;
  float floor;
  float peak;
  float scale;
};

struct SampleKernels {
  // Tokens [first, first + count) of the row. The rest of the tile becomes minus infinity.
  void (*adjust)(const float* logits, const Adjustments& adjustments, int first, int count, float* tile);
  float (*peak)(const float* tile);              // NaN counts as infinity
  int (*count)(const float* tile, float floor);  // of the logits from `floor` up
  // Writes e^(logit - peak), or 0 below `floor`, and gives the sum.
  float (*weigh)(const float* tile, float floor, float peak, float* weights);
  float (*sum_above)(const float* weights, float weight);
  // Copies the logits in [floor, ceiling), and gives their count.
  int (*gather)(const float* tile, float floor, float ceiling, float* found);
  // Writes a close upper bound of each score, and gives the largest.
  float (*bound_scores)(const float* tile, int first, const Race& race, float* bounds);
};

}  // namespace gatefuse::cpu
