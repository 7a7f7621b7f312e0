// Which rows each warp of the general tile kernel takes.
#pragma once

#include "backends/cuda/matmul/general/weight_ring.cuh"
#include "backends/cuda/matmul/schedule.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ int consumer_warps() { return (blockDim.x - GeneralTile::producer_threads) / 32; }

__device__ __forceinline__ int first_pair_of(const Item& item, int warp) {
  return (item.row_block * consumer_warps() + warp) * warp_pairs;
}

// Walks through the chunks of one warp's items.
struct ItemCursor {
  const Schedule& schedule;
  int warp;
  int chunks;
  uint32_t index = blockIdx.x;
  Item item = schedule.item(index);
  int chunk = 0;

  __device__ __forceinline__ bool next(ChunkPlace& place) {
    if (item.tile.count == 0) return false;
    place = {item.tile.expert, first_pair_of(item, warp), chunk};
    if (++chunk == chunks) {
      chunk = 0;
      item = schedule.item(index += gridDim.x);
    }
    return true;
  }
};

}  // namespace gatefuse::cuda
