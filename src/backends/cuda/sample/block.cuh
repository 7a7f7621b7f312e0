// How the second kernel's block works through a row together. All its threads call these functions. The
// blocks of a cluster all do the same, except where they share out a pass over the tokens.
#pragma once

#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/sample/row.cuh"

namespace gatefuse::cuda::sample {

inline constexpr int block_threads = 1024;
inline constexpr int cluster_blocks = 8;  // where there are clusters

template <class Value, class Reduce>
__device__ __forceinline__ Value block_reduce(Value own, Reduce reduce_warp) {
  __shared__ __align__(8) std::byte storage[32 * sizeof(Value)];
  auto* of_warps = reinterpret_cast<Value*>(storage);
  own = reduce_warp(own);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return reduce_warp(of_warps[threadIdx.x % 32]);
}

__device__ __forceinline__ Entry block_best(const Entry& own) {
  return block_reduce(own, [](const Entry& entry) { return warp_best(entry); });
}

__device__ __forceinline__ float block_peak(float own) {
  return value_at(block_reduce(level_of(own), [](int level) { return __reduce_max_sync(all_lanes, level); }));
}

// In a fixed order.
__device__ __forceinline__ float block_total(float own) {
  return block_reduce(own, [](float value) { return warp_sum(value); });
}

// Wraps around.
__device__ __forceinline__ uint32_t sum_of_earlier_threads(uint32_t own) {
  __shared__ uint32_t of_warps[32];
  const uint32_t through = sum_through_lane(own);
  __syncthreads();
  if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = through;
  __syncthreads();
  const unsigned lane = threadIdx.x % 32;
  return __reduce_add_sync(all_lanes, lane < threadIdx.x / 32 ? of_warps[lane] : 0) + through - own;
}

template <class Body>
__device__ __forceinline__ void for_tiles(const Row& row, Body body) {
  for (int index = threadIdx.x; index < row.tile_count; index += block_threads) body(row.tiles[index]);
}

// Adds up an integer that lies at the same place in each block's shared memory.
__device__ __forceinline__ uint64_t cluster_total(const uint64_t& own) {
  if (cluster_size() == 1) {
    __syncthreads();
    return own;
  }
  synchronize_cluster();
  uint64_t total = 0;
#pragma unroll
  for (int rank = 0; rank < cluster_blocks; ++rank) total += in_block(own, rank);
  synchronize_cluster();
  return total;
}

// For a test of for_tokens(), which gives each block of a cluster other tiles.
__device__ __forceinline__ bool is_own_share() {
  return ((threadIdx.x ^ blockIdx.x) & (cluster_size() - 1)) == 0;
}

// Calls body(a lane's adjusted logits, its first token) in the tiles that are `wanted`. Neighbouring tiles go
// to different warps.
template <class Wanted, class Body>
__device__ __forceinline__ void for_tokens(const Row& row, Wanted wanted, Body body) {
  const float* values = row.adjusted != nullptr ? row.adjusted : row.given;
  const int lane = threadIdx.x % 32;
  for (int start = threadIdx.x / 32; start < row.tile_count; start += block_threads) {
    const int own = start + 32 * lane;
    for (uint32_t left = __ballot_sync(all_lanes, own < row.tile_count && wanted(row.tiles[own])); left != 0;
         left &= left - 1) {
      const int first = (start + 32 * (__ffs(left) - 1)) * tile_tokens + lane;
      LaneLogits logits;
      row.read(values, first, -INFINITY, logits);
      body(logits, first);
    }
  }
}

// The sum of e^(logit - peak) over the row, from the tiles' own.
__device__ __forceinline__ float row_mass(const Row& row, Summary Tile::*logits, float peak) {
  float mass = 0;
  for_tiles(row,
            [&](const Tile& tile) { mass += (tile.*logits).mass * chance_of((tile.*logits).peak, peak); });
  return block_total(mass);
}

}  // namespace gatefuse::cuda::sample
