// What the kernel of the transposed matmul takes, and how it divides its shared memory.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

struct TransposedTile {
  static constexpr int threads = 256;
  static constexpr int tokens = 128;
  static constexpr int rows = 64;  // of weights, in one stage
  static constexpr int panel_bytes = rows * quarter_bytes;
  static constexpr int decoded_bytes = 4 * panel_bytes;
  static constexpr int activation_bytes = tokens * quarter_bytes;

  // How many stages there are of each kind. Only wgmma runs while the same warps decode.
  struct Stages {
    int decoded, activations, packed;
  };
  GATEFUSE_INLINE static constexpr Stages stages(bool overlaps) {
    return overlaps ? Stages{2, 3, 3} : Stages{1, 2, 1};
  }
};

struct TransposedArguments {
  View weights;  // [E, N, K]; `vectors` counts only for floats
  int rows;
  int spans;
  int64_t row_bytes;
  int span_bytes;
  int pitch;            // of a packed span in shared memory
  bool whole_pieces;    // as in Weights
  const float* scales;  // optional [E]
  Activations x;        // in the sequential order
  SortedSlots sorted;
  int tokens;
  int top_k;
  View out;
};

}  // namespace gatefuse::cuda
