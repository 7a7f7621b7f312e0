// What the kernels of the transposed matmul take, and how they divide their shared memory.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

struct TransposedTile {
  static constexpr int threads = 256;  // that decode, and that multiply; on Hopper they are not the same
  static constexpr int tokens = 128;
  static constexpr int rows = 64;              // of weights, in one stage
  static constexpr int most_span_bytes = 272;  // of packed weights
  static constexpr int panel_bytes = rows * quarter_bytes;
  static constexpr int decoded_bytes = 4 * panel_bytes;
  static constexpr int activation_bytes = tokens * quarter_bytes;

  // How many stages there are of each kind. They lie in this order, from a multiple of 1024.
  struct Stages {
    int decoded, activations, packed;

    GATEFUSE_INLINE constexpr int bytes(int pitch) const {
      return decoded * decoded_bytes + activations * activation_bytes + packed * rows * pitch;
    }
  };
  GATEFUSE_INLINE static constexpr Stages stages(bool on_hopper) {
    return on_hopper ? Stages{3, 3, 4} : Stages{1, 2, 1};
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
  // The rows may be cut into parts, whose sums lie side by side in out.
  int parts;
  int part_stages;
  int64_t part_bytes;
  View out;
  bool stores_eights;  // out has 16-bit values, in aligned runs of eight
};

using TransposedKernel = void (*)(TransposedArguments, uint64_t*);
// A block for each item.
TransposedKernel general_transposed_kernel(bool has_floats);
// Its blocks take the items in turn, and it needs packed weights.
TransposedKernel hopper_transposed_kernel();

}  // namespace gatefuse::cuda
