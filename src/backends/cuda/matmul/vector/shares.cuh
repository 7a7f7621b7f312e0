// A vector block's share of each matrix.
#pragma once

#include "backends/cuda/matmul/vector/arguments.h"

namespace gatefuse::cuda {

struct Strip {
  int slot;
  int first_row;
  int rows;  // of a gate, as many as of its up
};

class Share {
 public:
  // Neighbouring matrices count the blocks from opposite ends, so that different blocks get their rests.
  __device__ __forceinline__ Share(const VectorArguments& arguments, int index)
      : matrix(arguments.matrices[index]), gated_(arguments.gated) {
    const int block = index % 2 == 1 && !arguments.combines ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    first_ = block * matrix.block_panels + min(block, matrix.larger_blocks);
    panels_ = matrix.block_panels + (block < matrix.larger_blocks ? 1 : 0);
  }

  __device__ __forceinline__ int strips() const {
    return matrix.has_floats ? min(panels_, 1) : gated_ ? panels_ : (panels_ + 1) / 2;
  }

  __device__ __forceinline__ Strip strip(int index) const {
    if (matrix.has_floats) return {0, first_, panels_};
    const int skipped = gated_ ? index : 2 * index;
    const int slot = matrix.slot_panels.quotient(first_ + skipped);
    const int row = (first_ + skipped - slot * static_cast<int>(matrix.slot_panels.divisor)) * warp_pairs;
    return {slot, row,
            min(matrix.weights.sides[0].rows - row, min(panels_ - skipped, gated_ ? 1 : 2) * warp_pairs)};
  }

  const VectorMatrix& matrix;

 private:
  bool gated_;
  int first_;
  int panels_;
};

}  // namespace gatefuse::cuda
