// Sorts a call's slots into tiles, and finds those of one block's run. Every block does that for itself,
// which takes no longer than reading the result of a sort would, and saves its launch.
#pragma once

#include "backends/cuda/matmul/stream/arguments.h"
#include "backends/cuda/moe/slots.cuh"
#include "formats/plain_block.h"

namespace gatefuse::cuda {

// Tiles are in the order of their experts, and count from the block's first one. The sort's own memory
// follows `Memory`.
template <class Arguments, class Memory>
class SlotSort {
 public:
  __device__ __forceinline__ int expert(uint32_t tile) const { return memory_.tiles[tile].expert; }

  __device__ __forceinline__ int band(uint32_t tile, int position) const {
    const int band = position + memory_.tiles[tile].first_band;
    return band < arguments_.bands ? band : band - arguments_.bands;
  }

 protected:
  __device__ __forceinline__ SlotSort(const Arguments& arguments, uint32_t run, Memory& memory)
      : arguments_(arguments), memory_(memory), run_(run) {}

  // Where a run starts, in tiles with 32 bits of fraction.
  __device__ __forceinline__ uint64_t place(uint32_t tiles, uint32_t run) const {
    return tiles * run * arguments_.run_share;
  }

  __device__ __forceinline__ Slot slot_at(uint32_t index) const {
    const int token = index * arguments_.top_k_reciprocal >> 20;
    return {token, static_cast<int>(index) - token * arguments_.slots.top_k};
  }

  __device__ __forceinline__ void clear_counts(int thread, int threads) const {
#pragma unroll 1
    for (int expert = thread; expert <= arguments_.slots.experts; expert += threads) counts()[expert] = 0;
  }

  // Each thread has `batch` loads in flight.
  template <int batch>
  __device__ __forceinline__ void count_slots(int thread, int threads) const {
    const Slots& slots = arguments_.slots;
    const int padded = round_up(all_slots(), 32);
#pragma unroll 1
    for (int first = thread; first < padded; first += batch * threads) {
      int64_t ids[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const Slot slot = slot_at(first + i * threads);
        ids[i] = first + i * threads < all_slots() ? id_of(slots, slot.token, slot.choice) : -1;
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int index = first + i * threads;
        if (index >= padded) break;
        const int expert = index < all_slots() ? expert_for(slots, slot_at(index).choice, ids[i]) : -1;
        experts()[index] = static_cast<int16_t>(expert);
        if (expert >= 0) atomicAdd(counts() + expert, 1);
      }
    }
  }

  __device__ __forceinline__ void note_tile(int index, int expert, int first_rank, int first_band) const {
    auto& tile = memory_.tiles[index];
    tile.expert = static_cast<int16_t>(expert);
    tile.first_rank = static_cast<int16_t>(first_rank);
    tile.first_band = first_band;
  }

  // By one warp, in which a lane takes neighbouring experts.
  __device__ __forceinline__ void list_tiles(int lane) const {
    const int all = arguments_.slots.experts + 1;
    const int share = divide_up(all, 32);
    const int first = lane * share;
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
    if (lane == 0) memory_.tile_count = tiles;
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

  // By one warp, in which a lane looks at 8 of each 256 slots. It fills `found` with the indices of a tile's
  // slots, and gives how many the expert has from `first_rank` on.
  __device__ __forceinline__ int find_slots(int16_t expert, int first_rank, int16_t* found) const {
    const int lane = threadIdx.x % 32;
    // As f16, experts compare two at a time, and -1 equals nothing.
    const auto wanted = bit_cast<half2>(expert * 0x10001U);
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
    const int through = sum_through_lane(__popc(matches)) - first_rank;
#pragma unroll 1
    for (uint32_t rank = through - 1; matches != 0; matches &= matches - 1, --rank) {
      const int bit = __ffs(matches) - 1;
      if (rank < StreamTile::tokens)
        found[rank] = static_cast<int16_t>(bit % 16 / 4 * 256 + 8 * lane + bit % 4 * 2 + bit / 16);
    }
    return __shfl_sync(all_lanes, through, 31);
  }

  const Arguments& arguments_;
  Memory& memory_;
  uint32_t run_;

 private:
  __device__ __forceinline__ int all_slots() const {
    return arguments_.slots.tokens * arguments_.slots.top_k;
  }
  // Of each expert, the shared one included; and then each slot's expert.
  __device__ __forceinline__ int* counts() const { return reinterpret_cast<int*>(&memory_ + 1); }
  __device__ __forceinline__ int16_t* experts() const {
    return reinterpret_cast<int16_t*>(counts() + arguments_.counts_bytes / sizeof(int));
  }

  // An expert's later tiles go through its bands in rotation, such that their blocks reach a band at about
  // the same time as the first tile's does. Then it comes from memory only once.
  __device__ __forceinline__ int first_band(uint32_t tiles, int tiles_before) const {
    const float run = __fdividef(tiles, arguments_.runs);  // in tiles
    const float lag = tiles_before - run * rintf(__fdividef(tiles_before, run));
    return min(__float2int_rn((lag - floorf(lag)) * arguments_.bands), arguments_.bands - 1);
  }
};

}  // namespace gatefuse::cuda
