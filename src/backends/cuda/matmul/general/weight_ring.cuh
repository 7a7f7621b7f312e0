// One warp's private pipeline of weight chunks, from the bank as stored into shared memory. Warps never wait
// for each other, and a ring keeps loading across the end of a tile.
#pragma once

#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda {

struct ChunkPlace {
  int expert;
  int first_pair;
  int chunk;
};

// `Cursor::next(ChunkPlace&)` names the chunks in the order of their use, and is false after the last.
template <class Format, class Cursor>
class WeightRing {
  using Shape = Chunk<Format>;

 public:
  __device__ __forceinline__ WeightRing(const Weights& weights, uint32_t memory, int depth, Cursor cursor)
      : weights_(weights), memory_(memory), depth_(depth), cursor_(cursor) {
#pragma unroll 1
    for (int stage = 0; stage < depth; ++stage) refill();
  }

  // Waits for the oldest chunk, and gives the addresses of this lane's two rows.
  __device__ __forceinline__ uint2 oldest() const {
    static_assert(deepest_ring == 4);
    await_copies<3>();
    if (depth_ < 4) await_copies<2>();
    if (depth_ < 3) await_copies<1>();
    if (depth_ < 2) await_copies<0>();
    __syncwarp();
    const uint32_t first = stage_address() + lane() / 4 * Shape::pair_stride;
    const uint32_t second = first + Shape::side_stride;
    if constexpr (Shape::aligned) return {first, second};
    return {first + (shifts_ & 15), second + (shifts_ >> 4 & 15)};
  }

  // Replaces the oldest chunk with the next one to load.
  __device__ __forceinline__ void refill() {
    __syncwarp();
    shifts_ >>= 8;
    ChunkPlace place;

    if (cursor_.next(place)) load(place);

    commit_copies();
    stage_ = stage_ + 1 == depth_ ? 0 : stage_ + 1;
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ uint32_t stage_address() const { return memory_ + stage_ * Shape::stage_bytes; }
  __device__ __forceinline__ static int shift_of(const char* address) {
    return Shape::aligned ? 0 : static_cast<int>(reinterpret_cast<uintptr_t>(address) & 15);
  }

  __device__ __forceinline__ void load(ChunkPlace place) {
    const int64_t offset = int64_t{place.chunk} * Shape::bytes;
    const char* starts[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Side& rows = weights_.sides[side];
      starts[side] = rows.data + place.expert * rows.expert_stride + place.first_pair * rows.stride + offset;
      shifts_ |= shift_of(starts[side] + lane() / 4 * rows.stride) << (8 * depth_ - 8 + 4 * side);
    }
    const bool is_full = offset + Shape::bytes <= weights_.row_bytes &&
                         place.first_pair + warp_pairs <= weights_.sides[1].rows;
    if (is_full && weights_.whole_pieces) {
      load_full(starts[0], 0);
      load_full(starts[1], 1);
    } else {
      const auto bytes = static_cast<int>(min(weights_.row_bytes - offset, int64_t{Shape::bytes}));
#pragma unroll 1
      for (int side = 0; side < 2; ++side)
        load_edge(side == 0 ? starts[0] : starts[1], side, place.first_pair, bytes);
    }
  }

  // Neighbouring lanes take neighbouring pieces, so that a row costs few memory requests.
  __device__ __forceinline__ void load_full(const char* start, int side) const {
    constexpr int rows_at_once = 32 / Shape::pieces;
    const int64_t stride = weights_.sides[side].stride;
    const int row = lane() / Shape::pieces;
    const int piece = lane() % Shape::pieces * 16;
    const char* from = start + row * stride + piece;
    const uint32_t to = stage_address() + side * Shape::side_stride + row * Shape::pair_stride + piece;
#pragma unroll
    for (int first = 0; first < warp_pairs; first += rows_at_once) {
      const int shift = shift_of(from);
      const bool is_needed = (Shape::pieces - 1) * 16 < Shape::bytes || piece < shift + Shape::bytes;
      if (row < min(rows_at_once, warp_pairs - first) && is_needed)
        stream_16_async(to + first * Shape::pair_stride, from - shift);
      from += rows_at_once * stride;
    }
  }

  // Reads nothing outside the view. Past the end of a row it writes zeros, which every format decodes as 0.
  __device__ __forceinline__ void load_edge(const char* start, int side, int first_pair, int bytes) const {
    const Side& rows = weights_.sides[side];
    const int count = min(rows.rows - first_pair, warp_pairs) * Shape::pieces;
#pragma unroll 1
    for (int index = lane(); index < count; index += 32) {
      const int row = index / Shape::pieces;
      const int piece = index % Shape::pieces * 16;
      const char* chunk = start + row * rows.stride;
      const int first = piece - shift_of(chunk);
      const uint32_t to = stage_address() + side * Shape::side_stride + row * Shape::pair_stride + piece;
      if (weights_.whole_pieces) {
        const int wanted = min(max(bytes - first, 0), 16);
        copy_part_of_16_async(to, wanted > 0 ? chunk + first : rows.data - shift_of(rows.data), wanted);
      } else {
#pragma unroll 4
        for (int i = first; i < first + 16; ++i)
          write_shared_8(to + i - first, i >= 0 && i < bytes ? chunk[i] : 0);
      }
    }
  }

  const Weights& weights_;
  uint32_t memory_;
  int depth_;
  Cursor cursor_;
  int stage_ = 0;
  // A byte for each chunk in the ring, oldest lowest; a nibble for each of the lane's rows.
  uint32_t shifts_ = 0;
};

}  // namespace gatefuse::cuda
