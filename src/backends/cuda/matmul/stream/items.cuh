// A stream block's share of the work.
#pragma once

#include "backends/cuda/matmul/stream/pinned.cuh"
#include "backends/cuda/matmul/stream/slot_sort.cuh"
#include "backends/cuda/ptx/barrier.cuh"

namespace gatefuse::cuda {

enum StreamBarrier { among_multipliers = 1, among_copiers, after_sort };

// Of the block's part of the rows.
__device__ __forceinline__ int first_span(const StreamArguments& arguments) {
  return blockIdx.x * arguments.part_spans;
}

// Items count from the start of the block's first tile.
class StreamItems : public SlotSort<StreamArguments, StreamMemory> {
 public:
  // A barrier of the whole block must follow.
  __device__ __forceinline__ StreamItems(const StreamArguments& arguments, uint32_t run, StreamMemory& memory)
      : SlotSort(arguments, run, memory) {
    if (is_dense()) {
      if (threadIdx.x < StreamTile::most_block_tiles) note_tile(threadIdx.x, 0, 0, 0);
      return;
    }
    clear_counts(threadIdx.x, blockDim.x);
  }

  // By the warps that copy.
  __device__ __forceinline__ void sort() {
    if (!is_dense()) {
      count_slots<5>(sorter(), sorters());
      synchronize_some(among_copiers, sorters());
      if (sorter() < 32) list_tiles(sorter());
      __syncwarp();
      synchronize_some(among_copiers, sorters());
      arrive_with_some(after_sort, sorters() + 32 * arguments_.multipliers);
    }
    find_run();
  }

  // By the warps that multiply, which then need a barrier of their own.
  __device__ __forceinline__ void await_sort() {
    if (is_dense()) return find_run();
    synchronize_some(after_sort, sorters() + 32 * arguments_.multipliers);
    find_run();
#pragma unroll 1
    for (uint32_t tile = threadIdx.x / 32; tile * arguments_.bands < end; tile += arguments_.multipliers)
      list_slots(memory_.tiles[tile]);
  }

  // Of a dense matmul.
  __device__ __forceinline__ int first_token(uint32_t tile) const {
    return (first_tile_ + tile) * StreamTile::tokens;
  }

  // Its token is negative if the tile has fewer.
  __device__ __forceinline__ Slot slot(uint32_t tile, int rank) const {
    if (is_dense()) {
      const int token = first_token(tile) + rank;
      return {token < arguments_.slots.tokens ? token : -1, 0};
    }
    const int index = memory_.tiles[tile].slots[rank];
    return index >= 0 ? slot_at(index) : Slot{-1, 0};
  }

  uint32_t begin;
  uint32_t end;

 private:
  __device__ __forceinline__ int sorter() const { return threadIdx.x - 32 * arguments_.multipliers; }
  __device__ __forceinline__ int sorters() const { return 32 * arguments_.copiers; }
  __device__ __forceinline__ bool is_dense() const { return arguments_.slots.ids.data == nullptr; }

  // A tile counts as more than its bands, so a block that has to take up another one gets fewer.
  __device__ __forceinline__ void find_run() {
    const uint32_t tiles = is_dense() ? divide_up(arguments_.slots.tokens, StreamTile::tokens)
                                      : __shfl_sync(all_lanes, memory_.tile_count, 0);
    const uint64_t start = place(tiles, run_);
    const uint64_t stop = min(place(tiles, run_ + 1), uint64_t{tiles} << 32);
    const auto position = [&](uint64_t at) {
      const uint32_t cost = arguments_.tile_cost;
      return max(__umulhi(static_cast<uint32_t>(at), arguments_.bands + cost), cost) - cost;
    };
    first_tile_ = static_cast<uint32_t>(start >> 32);
    begin = position(start);
    end = (static_cast<uint32_t>(stop >> 32) - first_tile_) * arguments_.bands + position(stop);
  }

  // By one warp.
  __device__ __forceinline__ void list_slots(StreamMemory::BlockTile& tile) const {
    const int lane = threadIdx.x % 32;
    if (lane >= find_slots(tile.expert, tile.first_rank, tile.slots) && lane < StreamTile::tokens)
      tile.slots[lane] = -1;
  }

  uint32_t first_tile_;
};

}  // namespace gatefuse::cuda
