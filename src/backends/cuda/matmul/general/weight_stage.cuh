// One warp's rows of weights, on their way from the bank as stored into shared memory.
#pragma once

#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/matmul/general/memory.h"
#include "backends/cuda/ptx/guarded_copy.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda {

// It holds one stretch of each row: a span of codes, or half a span of floats. The rows of a pair lie side by
// side if that spreads the decoder's reads over the banks.
template <class Format, bool pairs_are_adjacent>
class WeightStage {
  using Shape = Chunk<Format>;
  static constexpr int chunks = Format::quantized ? 1 : 2;
  static constexpr int stretch_bytes = chunks * Shape::bytes;
  static constexpr int pieces = chunks * Shape::pieces;
  static constexpr int pitch = GeneralMemory::of<Format>(false).row_pitch;
  static constexpr int strip_bytes = 2 * warp_pairs * pitch;
  static constexpr int pair_stride = pairs_are_adjacent ? 2 * pitch : pitch;
  static constexpr int side_stride = pairs_are_adjacent ? pitch : warp_pairs * pitch;

 public:
  // `memory` is that of all warps.
  __device__ __forceinline__ WeightStage(const Weights& weights, uint32_t memory)
      : weights_(weights), memory_(memory + threadIdx.x / 32 * GeneralTile::strips * strip_bytes) {}

  // The addresses of this lane's two rows, in the stretch that was loaded last.
  __device__ __forceinline__ uint2 rows(int strip) const {
    const uint32_t first = memory_ + strip * strip_bytes + lane() / 4 * pair_stride;
    const uint32_t second = first + side_stride;
    if constexpr (Shape::aligned) return {fresh(first), fresh(second)};
    return {fresh(first + (shifts_ >> 16 * strip & 15)), fresh(second + (shifts_ >> (16 * strip + 8) & 15))};
  }

  // Goes to the start of other rows. Those that do not exist are not loaded.
  __device__ __forceinline__ void seek(int expert, int first_pair) {
    left_ = weights_.row_bytes;
    first_pair_ = first_pair;
    shifts_ = 0;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Side& rows = weights_.sides[side];
      const char* start = rows.data + expert * rows.expert_stride + first_pair * rows.stride;
      from_[side] = start + own_offset(side);
#pragma unroll
      for (int strip = 0; strip < GeneralTile::strips; ++strip)
        shifts_ |= shift_of(start + (strip * warp_pairs + lane() / 4) * rows.stride)
                   << (16 * strip + 8 * side);
    }
  }

  __device__ __forceinline__ void advance() {
    left_ -= stretch_bytes;
    from_[0] += stretch_bytes;
    from_[1] += stretch_bytes;
    shifts_ = (shifts_ + stretch_bytes % 16 * 0x01010101U) & 0x0F0F0F0FU;
  }

  // A load is `begin_load` and then each of its parts. Those have no branch, so they can lie among the
  // products. All at once, they would hold up the warp until the memory had taken them.
  static constexpr int parts = 2 * GeneralTile::pairs / 4;

  __device__ __forceinline__ void begin_load() {
    is_full_ = left_ >= stretch_bytes && first_pair_ <= weights_.sides[1].rows - GeneralTile::pairs &&
               weights_.whole_pieces;
    if (is_full_) return;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) load_edge(side);
  }

  __device__ __forceinline__ void load_part(int part) const {
    const int side = part % 2;
    const int pair = part / 2 * 4;
    const int own = lane() % 8 * 16;
    const char* from = from_[side] + pair * weights_.sides[side].stride;
    const uint32_t to = memory_ + lane() / 8 * pair_stride + own + offset_of(side, pair);
    const int shift = shift_of(from);
#pragma unroll
    for (int offset = 0; offset < 16 * pieces; offset += 8 * 16) {
      const bool is_needed = offset + 7 * 16 < stretch_bytes || offset + own < shift + stretch_bytes;
      stream_16_async_if(is_full_ & is_needed, to + offset, from - shift + offset);
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ static int shift_of(const char* address) {
    return Shape::aligned ? 0 : static_cast<int>(reinterpret_cast<uintptr_t>(address) & 15);
  }
  __device__ __forceinline__ static int offset_of(int side, int pair) {
    return pair / warp_pairs * strip_bytes + side * side_stride + pair % warp_pairs * pair_stride;
  }
  // Eight lanes take neighbouring pieces, so that a row costs few memory requests.
  __device__ __forceinline__ int64_t own_offset(int side) const {
    return lane() / 8 * weights_.sides[side].stride + lane() % 8 * 16;
  }

  // Reads nothing outside the view. Past the end of a row it writes zeros, which every format decodes as 0.
  __device__ __forceinline__ void load_edge(int side) const {
    const Side& rows = weights_.sides[side];
    const char* start = side == 0 ? from_[0] - own_offset(0) : from_[1] - own_offset(1);
    const auto bytes = static_cast<int>(min(left_, int64_t{stretch_bytes}));
    const int count = min(max(rows.rows - first_pair_, 0), GeneralTile::pairs) * pieces;
#pragma unroll 1
    for (int index = lane(); index < count; index += 32) {
      const int pair = index / pieces;
      const int piece = index % pieces * 16;
      const char* row = start + pair * rows.stride;
      const int first = piece - shift_of(row);
      const uint32_t to = memory_ + offset_of(side, pair) + piece;
      if (weights_.whole_pieces) {
        const int wanted = min(max(bytes - first, 0), 16);
        copy_part_of_16_async(to, wanted > 0 ? row + first : rows.data - shift_of(rows.data), wanted);
      } else {
#pragma unroll 4
        for (int i = first; i < first + 16; ++i)
          write_shared_8(to + i - first, i >= 0 && i < bytes ? row[i] : 0);
      }
    }
  }

  const Weights& weights_;
  uint32_t memory_;
  const char* from_[2];  // the lane's first piece of each side
  int64_t left_;         // of a row's bytes
  int first_pair_;
  bool is_full_;     // all of the stretch exists, and can be copied in whole pieces
  uint32_t shifts_;  // a byte for each of the lane's rows
};

}  // namespace gatefuse::cuda
