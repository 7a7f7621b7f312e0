// A strip block's share of the work. Every block sorts the slots for itself, which takes no longer than
// reading the result of a sort would, and saves its launch.
#pragma once

#include "backends/cuda/matmul/strip/arguments.h"
#include "backends/cuda/moe/slots.cuh"
#include "formats/plain_block.h"

namespace gatefuse::cuda::strip {

// Tiles are in the order of their experts, and items count from the start of the block's first tile.
class Items {
 public:
  // A barrier of the whole block must follow.
  __device__ __forceinline__ Items(const Arguments& arguments, uint32_t run, Memory& memory)
      : arguments_(arguments), memory_(memory), run_(run) {
#pragma unroll 1
    for (int expert = thread(); expert <= arguments.slots.experts; expert += threads()) counts()[expert] = 0;
  }

  // By the whole block.
  __device__ __forceinline__ void find() {
    count_slots();
    __syncthreads();
    if (thread() < 32) list_tiles();
    __syncthreads();
    const uint32_t tiles = __shfl_sync(all_lanes, memory_.tile_count, 0);
    const uint64_t start = place(tiles, run_);
    const uint64_t stop = min(place(tiles, run_ + 1), uint64_t{tiles} << 32);
    const auto first_tile = static_cast<uint32_t>(start >> 32);
    begin = __umulhi(static_cast<uint32_t>(start), arguments_.strips);
    end = (static_cast<uint32_t>(stop >> 32) - first_tile) * arguments_.strips +
          __umulhi(static_cast<uint32_t>(stop), arguments_.strips);
  }

  __device__ __forceinline__ uint32_t tile_of(uint32_t item) const { return item / arguments_.strips; }
  __device__ __forceinline__ int expert(uint32_t tile) const { return memory_.tiles[tile].expert; }

  __device__ __forceinline__ int strip(uint32_t tile, int position) const {
    const int strip = position + memory_.tiles[tile].first_strip;
    return strip < arguments_.strips ? strip : strip - arguments_.strips;
  }

  // A whole warp calls this. It gives the slot of token lane / 4, or a negative token.
  __device__ __forceinline__ Slot slot(uint32_t tile) const {
    const int lane = threadIdx.x % 32;
    const Memory::BlockTile own = memory_.tiles[tile];
    int16_t* found = memory_.found_slots[thread() / 32];
    // A lane looks at 8 of each 256 slots. As f16, experts compare two at a time, and -1 equals nothing.
    const auto wanted = bit_cast<half2>(own.expert * 0x10001U);
    uint32_t matches = 0;
#pragma unroll
    for (int part = 0; part < Limits::most_slots / 256; ++part) {
      if (256 * part + 8 * lane >= all_slots()) continue;
      const auto pairs =
          bit_cast<formats::WordCodes>(reinterpret_cast<const uint4*>(experts())[32 * part + lane]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        matches |= __heq2_mask(bit_cast<half2>(pairs.words[i]), wanted) & 0x10001U << (4 * part + i);
    }
    const int through = sum_through_lane(__popc(matches)) - own.first_rank;
    __syncwarp();
#pragma unroll 1
    for (uint32_t rank = through - 1; matches != 0; matches &= matches - 1, --rank) {
      const int bit = __ffs(matches) - 1;
      if (rank < Limits::tokens)
        found[rank] = static_cast<int16_t>(bit % 16 / 4 * 256 + 8 * lane + bit % 4 * 2 + bit / 16);
    }
    __syncwarp();
    return lane / 4 < __shfl_sync(all_lanes, through, 31) ? slot_at(found[lane / 4]) : Slot{-1, 0};
  }

  uint32_t begin;
  uint32_t end;

 private:
  __device__ __forceinline__ static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ __forceinline__ static int threads() { return blockDim.x * blockDim.y; }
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

  __device__ __forceinline__ Slot slot_at(uint32_t index) const {
    const int token = index * arguments_.top_k_reciprocal >> 20;
    return {token, static_cast<int>(index) - token * arguments_.slots.top_k};
  }

  __device__ __forceinline__ void count_slots() const {
    constexpr int batch = 3;  // loads in flight
    const Slots& slots = arguments_.slots;
    const int padded = round_up(all_slots(), 32);
#pragma unroll 1
    for (int first = thread(); first < padded; first += batch * threads()) {
      int64_t ids[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const Slot slot = slot_at(first + i * threads());
        ids[i] = first + i * threads() < all_slots() ? id_of(slots, slot.token, slot.choice) : -1;
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int index = first + i * threads();
        if (index >= padded) break;
        const int expert = index < all_slots() ? expert_for(slots, slot_at(index).choice, ids[i]) : -1;
        experts()[index] = static_cast<int16_t>(expert);
        if (expert >= 0) atomicAdd(counts() + expert, 1);
      }
    }
  }

  // An expert's later tiles go through its strips in rotation, such that their blocks reach a strip at about
  // the same time as the first tile's does. Then it comes from memory only once.
  __device__ __forceinline__ int first_strip(uint32_t tiles, int tiles_before) const {
    const float run = __fdividef(tiles, arguments_.runs);  // in tiles
    const float lag = tiles_before - run * rintf(__fdividef(tiles_before, run));
    return min(__float2int_rn((lag - floorf(lag)) * arguments_.strips), arguments_.strips - 1);
  }

  // By one warp, in which a lane takes neighbouring experts.
  __device__ __forceinline__ void list_tiles() const {
    const int all = arguments_.slots.experts + 1;
    const int share = divide_up(all, 32);
    const int first = threadIdx.x * share;
    const auto tiles_of = [&](int expert) {
      return expert < all ? static_cast<uint32_t>(counts()[expert] + Limits::tokens - 1) / Limits::tokens : 0;
    };
    int own = 0;
#pragma unroll 5
    for (int i = 0; i < share; ++i) own += tiles_of(first + i);
    const int through = sum_through_lane(own);
    const uint32_t tiles = __shfl_sync(all_lanes, through, 31);
    if (threadIdx.x == 0) memory_.tile_count = tiles;
    const int first_tile = place(tiles, run_) >> 32;
    const int last_tile = (place(tiles, run_ + 1) >> 32) - first_tile;
    int tile = through - own - first_tile;
    if (tile + own <= 0) return;
#pragma unroll 1
    for (int expert = first; tile <= last_tile && tile < through - first_tile; ++expert) {
      const int count = counts()[expert];
#pragma unroll 1
      for (int rank = 0; rank < count; rank += Limits::tokens, ++tile) {
        if (tile >= 0 && tile <= last_tile)
          memory_.tiles[tile] = {static_cast<int16_t>(expert), static_cast<int16_t>(rank),
                                 rank == 0 ? 0 : first_strip(tiles, rank / Limits::tokens)};
      }
    }
  }

  const Arguments& arguments_;
  Memory& memory_;
  uint32_t run_;
};

}  // namespace gatefuse::cuda::strip
