#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/moe/stages.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

// Loads runs of a row of the input, times the norm's weight, and adds the squares of x itself to `squares`.
template <int count, class Index>
__device__ __forceinline__ void load_weighted(const NormedInput& input, const char* row,
                                              float4 (&values)[count], float& squares, Index index) {
  load_fours(input.x, values, [&](int i) { return Place{row, index(i)}; });
  if (input.norm_weight.data == nullptr) return;
  float4 weights[count];
  load_fours(input.norm_weight, weights, [&](int i) { return Place{input.norm_weight.data, index(i)}; });
#pragma unroll
  for (int i = 0; i < count; ++i) {
    squares = add_dot(squares, values[i], values[i]);
    values[i] = values[i] * weights[i];
  }
}

// What is left of the norm after load_weighted.
__device__ __forceinline__ float norm_factor(const NormedInput& input, float squares) {
  return input.norm_weight.data != nullptr ? rsqrtf(squares / input.x.columns + input.eps) : 1.0F;
}

// Starts a row on its way from memory while the kernel before this one is still at work.
__device__ __forceinline__ void prefetch_row(const View& view, const char* row, int first, int end,
                                             int thread, int threads) {
  const int value_bytes = view.type == Type::f32 ? 4 : 2;
  for (int index = first + thread * 16; index < min(end, view.columns); index += threads * 16) {
    prefetch_to_l2(row + int64_t{index} * value_bytes);
  }
}

}  // namespace gatefuse::cuda
