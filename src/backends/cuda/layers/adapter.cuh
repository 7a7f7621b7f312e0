// An adapter's side product. Each of the last blocks multiplies one row of down with the input as it stages
// that, so the results are in the mail by the time the main product is done.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/layers/worker.cuh"

namespace gatefuse::cuda::layers {

// The first blocks have more strips.
__device__ __forceinline__ int own_rank() { return gridDim.x - 1 - blockIdx.x; }

__device__ __forceinline__ float add_dot_of_halves(float sum, uint2 halves, float4 values) {
  const float2 low = unpack_halves(halves.x);
  const float2 high = unpack_halves(halves.y);
  return add_dot(sum, {low.x, low.y, high.x, high.y}, values);
}

// By one warp, once the input is staged.
__device__ __forceinline__ void post_inner(const Worker& worker, const SideProduct& adapter) {
  const int lane = threadIdx.x % 32;
  const float sum = warp_sum(lane < Block::workers ? worker.memory.inner_parts[lane] : 0);
  if (lane == 0) post(worker.mail(adapter.inner + own_rank()), sum);
  __syncwarp();
}

// By a whole warp, of a row of up in each lane.
__device__ __forceinline__ float side_product(const Worker& worker, const SideProduct& adapter, int row) {
  constexpr int words = 2;  // of the mail, that a lane collects at once
  const int lane = threadIdx.x % 32;
  const auto* pieces = reinterpret_cast<const uint4*>(adapter.up + int64_t{row} * adapter.up_stride);
  float sums[2] = {};
#pragma unroll 1
  for (int first = 0; first < adapter.ranks; first += 32 * words) {
    const int left = adapter.ranks - first;
    uint4 halves[4 * words];
#pragma unroll
    for (int i = 0; i < 4 * words; ++i) halves[i] = 8 * i < left ? __ldg(pieces + first / 8 + i) : uint4{};
    float inner[words];
#pragma unroll
    for (int i = 0; i < words; ++i) inner[i] = 32 * i + lane < left ? missing() : 0;
    collect(inner, [&](int i) { return worker.mail(adapter.inner + first + 32 * i + lane); });
#pragma unroll
    for (int i = 0; i < 4 * words; ++i) {
      if (8 * i >= left) break;
      const auto value = [&](int rank) { return __shfl_sync(all_lanes, inner[i / 4], i % 4 * 8 + rank); };
      sums[0] =
          add_dot_of_halves(sums[0], {halves[i].x, halves[i].y}, {value(0), value(1), value(2), value(3)});
      sums[1] =
          add_dot_of_halves(sums[1], {halves[i].z, halves[i].w}, {value(4), value(5), value(6), value(7)});
    }
  }
  return sums[0] + sums[1];
}

}  // namespace gatefuse::cuda::layers
