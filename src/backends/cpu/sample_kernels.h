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

// A token may beat the best score so far only if its uniform number is below e^((logit - peak) scale - best).
struct Race {
  sampling::NoiseKey key;
  float floor;
  float peak;
  float scale;
  float best;
};

struct SampleKernels {
  // Tokens [first, first + count) of the row. The rest of the tile becomes minus infinity.
  void (*adjust)(const float* logits, const Adjustments& adjustments, int first, int count, float* tile);
  float (*peak)(const float* tile);  // NaN counts as infinity
  // These two take the logits from `floor` up.
  int (*count)(const float* tile, float floor);
  float (*mass)(const float* tile, float floor, float peak);  // the sum of e^(logit - peak)
  // Copies the logits in [floor, ceiling), and gives their count.
  int (*gather)(const float* tile, float floor, float ceiling, float* found);
  uint32_t (*least_noise_bits)(sampling::NoiseKey key, int first);
  // Lists the places in the tile that may win, and gives their count.
  int (*contenders)(const float* tile, int first, const Race& race, uint8_t* places);
};

}  // namespace gatefuse::cpu
