// A span of rounded activations, on its way through shared memory.
#pragma once

#include "backends/cuda/matmul/token/spans.cuh"
#include "backends/cuda/matmul/vector/arguments.h"

namespace gatefuse::cuda {

__device__ __forceinline__ int sum_index(int lane) { return lane / 8 * 4 + lane % 4; }

__device__ __forceinline__ void store_span(StagedSpan& staged, const IntegerSpan& rounded) {
  const int lane = threadIdx.x % 32;
  *reinterpret_cast<uint4*>(staged.words[lane]) = {rounded.words[0], rounded.words[1], rounded.words[2],
                                                   rounded.words[3]};
  if (!IntegerSpan::has_low_bytes()) staged.sums[sum_index(lane)] = rounded.sum;
  if (lane == 0) staged.scale = rounded.scale;
}

template <class Format>
__device__ __forceinline__ TokenSpan<Format> load_span(const StagedSpan& staged) {
  const int lane = threadIdx.x % 32;
  const uint4 words = *reinterpret_cast<const uint4*>(staged.words[lane]);
  return {{{words.x, words.y, words.z, words.w}, staged.sums[sum_index(lane)], staged.scale}};
}

}  // namespace gatefuse::cuda
