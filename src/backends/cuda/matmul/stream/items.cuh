// A stream block's share of the work. Every block sorts the slots for itself, which takes no longer than
// reading the result of a sort would, and saves its launch.
#pragma once

#include "backends/cuda/matmul/stream/arguments.h"
#include "backends/cuda/moe/slots.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "formats/plain_block.h"

namespace gatefuse::cuda {

// The assembler neither computes the result anew where it is used, nor moves what depends on it out of a
// loop. Either would cost the loop over items, in time or in registers.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  return __shfl_sync(all_lanes, value, threadIdx.x % 32);
}

enum StreamBarrier { among_multipliers = 1, among_copiers, after_sort };

// Of the block's part of the rows.
__device__ __forceinline__ int first_span(const StreamArguments& arguments) {
  return blockIdx.x * arguments.part_spans;
}

// Tiles are in the order of their experts, and items count from the start of the block's first tile.
class StreamItems {
 public:
  // A barrier of the whole block must follow.
  __device__ __forceinline__ StreamItems(const StreamArguments& arguments, uint32_t run, StreamMemory& memory)
      : arguments_(arguments), memory_(memory), run_(run) {
    if (is_dense()) {
      if (threadIdx.x < StreamTile::most_block_tiles) note_tile(threadIdx.x, 0, 0, 0);
      return;
    }
#pragma unroll 1
    for (int expert = threadIdx.x; expert <= arguments.slots.experts; expert += blockDim.x)
      counts()[expert] = 0;
  }

  // By the warps that copy.
  __device__ __forceinline__ void sort() {
    if (!is_dense()) {
      count_slots();
      synchronize_some(among_copiers, sorters());
      if (sorter() < 32) list_tiles();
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

  __device__ __forceinline__ int expert(uint32_t tile) const { return memory_.tiles[tile].expert; }

  __device__ __forceinline__ int band(uint32_t tile, int position) const {
    const int band = position + memory_.tiles[tile].first_band;
    return band < arguments_.bands ? band : band - arguments_.bands;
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
  __device__ __forceinline__ int all_slots() const {
    return arguments_.slots.tokens * arguments_.slots.top_k;
  }
  // Of each expert, the shared one included; and then each slot's expert.
  __device__ __forceinline__ int* counts() const { return reinterpret_cast<int*>(&memory_ + 1); }
  __device__ __forceinline__ int16_t* experts() const {
    return reinterpret_cast<int16_t*>(counts() + arguments_.counts_bytes / sizeof(int));
  }

  // Where a run starts, in tiles with 32 bits of fraction.
  __device__ __forceinline__ uint64_t place(uint32_t tiles, uint32_t run) const {
    return tiles * run * arguments_.run_share;
  }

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

  __device__ __forceinline__ Slot slot_at(uint32_t index) const {
    const int token = index * arguments_.top_k_reciprocal >> 20;
    return {token, static_cast<int>(index) - token * arguments_.slots.top_k};
  }

  __device__ __forceinline__ void count_slots() const {
    constexpr int batch = 5;  // loads in flight
    const Slots& slots = arguments_.slots;
    const int padded = round_up(all_slots(), 32);
#pragma unroll 1
    for (int first = sorter(); first < padded; first += batch * sorters()) {
      int64_t ids[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const Slot slot = slot_at(first + i * sorters());
        ids[i] = first + i * sorters() < all_slots() ? id_of(slots, slot.token, slot.choice) : -1;
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int index = first + i * sorters();
        if (index >= padded) break;
        const int expert = index < all_slots() ? expert_for(slots, slot_at(index).choice, ids[i]) : -1;
        experts()[index] = static_cast<int16_t>(expert);
        if (expert >= 0) atomicAdd(counts() + expert, 1);
      }
    }
  }

  __device__ __forceinline__ void note_tile(int index, int expert, int first_rank, int first_band) const {
    StreamMemory::BlockTile& tile = memory_.tiles[index];
    tile.expert = static_cast<int16_t>(expert);
    tile.first_rank = static_cast<int16_t>(first_rank);
    tile.first_band = first_band;
  }

  // By one warp, in which a lane looks at 8 of each 256 slots.
  __device__ __forceinline__ void list_slots(StreamMemory::BlockTile& tile) const {
    const int lane = threadIdx.x % 32;
    // As f16, experts compare two at a time, and -1 equals nothing.
    const auto wanted = bit_cast<half2>(tile.expert * 0x10001U);
    uint32_t matches = 0;
#pragma unroll
    for (int part = 0; part < StreamTile::most_slots / 256; ++part) {
      if (256 * part + 8 * lane >= all_slots()) continue;
      const auto pairs =
          bit_cast<formats::WordCodes>(reinterpret_cast<const uint4*>(experts())[32 * part + lane]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        matches |= __heq2_mask(bit_cast<half2>(pairs.words[i]), wanted) & 0x10001U << (4 * part + i);
    }
    const int through = sum_through_lane(__popc(matches)) - tile.first_rank;
    if (lane >= __shfl_sync(all_lanes, through, 31) && lane < StreamTile::tokens) tile.slots[lane] = -1;
#pragma unroll 1
    for (uint32_t rank = through - 1; matches != 0; matches &= matches - 1, --rank) {
      const int bit = __ffs(matches) - 1;
      if (rank < StreamTile::tokens)
        tile.slots[rank] = static_cast<int16_t>(bit % 16 / 4 * 256 + 8 * lane + bit % 4 * 2 + bit / 16);
    }
  }

  // An expert's later tiles go through its bands in rotation, such that their blocks reach a band at about
  // the same time as the first tile's does. Then it comes from memory only once.
  __device__ __forceinline__ int first_band(uint32_t tiles, int tiles_before) const {
    const float run = __fdividef(tiles, arguments_.runs);  // in tiles
    const float lag = tiles_before - run * rintf(__fdividef(tiles_before, run));
    return min(__float2int_rn((lag - floorf(lag)) * arguments_.bands), arguments_.bands - 1);
  }

  // By one warp, in which a lane takes neighbouring experts.
  __device__ __forceinline__ void list_tiles() const {
    const int all = arguments_.slots.experts + 1;
    const int share = divide_up(all, 32);
    const int first = sorter() * share;
    const auto tiles_of = [&](int expert) {
      return expert < all
                 ? static_cast<uint32_t>(counts()[expert] + StreamTile::tokens - 1) / StreamTile::tokens
                 : 0;
    };
    int own = 0;
#pragma unroll 5
    for (int i = 0; i < share; ++i) own += tiles_of(first + i);
    const int through = sum_through_lane(own);
    const uint32_t tiles = __shfl_sync(all_lanes, through, 31);
    if (sorter() == 0) memory_.tile_count = tiles;
    const int first_tile = place(tiles, run_) >> 32;
    const int last_tile = (place(tiles, run_ + 1) >> 32) - first_tile;
    int tile = through - own - first_tile;
    if (tile + own <= 0) return;
#pragma unroll 1
    for (int expert = first; tile <= last_tile && tile < through - first_tile; ++expert) {
      const int count = counts()[expert];
#pragma unroll 1
      for (int rank = 0; rank < count; rank += StreamTile::tokens, ++tile) {
        if (tile >= 0 && tile <= last_tile)
          note_tile(tile, expert, rank, rank == 0 ? 0 : first_band(tiles, rank / StreamTile::tokens));
      }
    }
  }

  const StreamArguments& arguments_;
  StreamMemory& memory_;
  uint32_t run_;
  uint32_t first_tile_;
};

}  // namespace gatefuse::cuda
