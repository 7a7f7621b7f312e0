// A strip block's share of the work.
#pragma once

#include "backends/cuda/matmul/stream/slot_sort.cuh"
#include "backends/cuda/matmul/strip/arguments.h"

namespace gatefuse::cuda::strip {

// Items count from the start of the block's first tile.
class Items : public SlotSort<Arguments, Memory> {
 public:
  // A barrier of the whole block must follow.
  __device__ __forceinline__ Items(const Arguments& arguments, uint32_t run, Memory& memory)
      : SlotSort(arguments, run, memory) {
    clear_counts(thread(), threads());
  }

  // By the whole block.
  __device__ __forceinline__ void find() {
    count_slots<3>(thread(), threads());
    __syncthreads();
    if (thread() < 32) list_tiles(threadIdx.x);
    __syncthreads();
    const uint32_t tiles = __shfl_sync(all_lanes, memory_.tile_count, 0);
    const uint64_t start = place(tiles, run_);
    const uint64_t stop = min(place(tiles, run_ + 1), uint64_t{tiles} << 32);
    const auto first_tile = static_cast<uint32_t>(start >> 32);
    begin = __umulhi(static_cast<uint32_t>(start), arguments_.bands);
    end = (static_cast<uint32_t>(stop >> 32) - first_tile) * arguments_.bands +
          __umulhi(static_cast<uint32_t>(stop), arguments_.bands);
  }

  __device__ __forceinline__ uint32_t tile_of(uint32_t item) const { return item / arguments_.bands; }

  // A whole warp calls this. It gives the slot of token lane / 4, or a negative token.
  __device__ __forceinline__ Slot slot(uint32_t tile) const {
    const int lane = threadIdx.x % 32;
    const Memory::BlockTile own = memory_.tiles[tile];
    int16_t* found = memory_.found_slots[thread() / 32];
    __syncwarp();
    const int count = find_slots(own.expert, own.first_rank, found);
    __syncwarp();
    return lane / 4 < count ? slot_at(found[lane / 4]) : Slot{-1, 0};
  }

  uint32_t begin;
  uint32_t end;

 private:
  __device__ __forceinline__ static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ __forceinline__ static int threads() { return blockDim.x * blockDim.y; }
};

}  // namespace gatefuse::cuda::strip
