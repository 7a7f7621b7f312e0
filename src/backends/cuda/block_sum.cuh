#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/ptx/barrier.cuh"

namespace gatefuse::cuda {

// Sums x and y over the block's first `threads`, in a fixed order, and takes the peak of z. A barrier must
// come between two uses.
__device__ __forceinline__ float3 block_sums_and_peak(float3 own, unsigned threads = blockDim.x) {
  __shared__ float3 of_warps[32];
  own = {warp_sum(own.x), warp_sum(own.y), warp_peak(own.z)};
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  synchronize_some(0, threads);
  float3 all = of_warps[0];
#pragma unroll 4
  for (unsigned warp = 1; warp < threads / 32; ++warp) {
    all = {all.x + of_warps[warp].x, all.y + of_warps[warp].y, fmaxf(all.z, of_warps[warp].z)};
  }
  return all;
}

}  // namespace gatefuse::cuda
