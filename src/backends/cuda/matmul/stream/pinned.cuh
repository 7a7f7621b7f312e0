#pragma once

#include "backends/cuda/arithmetic.cuh"

namespace gatefuse::cuda {

// The assembler neither computes the result anew where it is used, nor moves what depends on it out of a
// loop. Either would cost the loop over items, in time or in registers.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  return __shfl_sync(all_lanes, value, threadIdx.x % 32);
}

}  // namespace gatefuse::cuda
