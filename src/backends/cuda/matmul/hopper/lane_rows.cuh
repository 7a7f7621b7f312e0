// Where a lane's two rows lie in a warpgroup's stage of weights.
#pragma once

#include "backends/cuda/matmul/hopper/arguments.h"

namespace gatefuse::cuda {

template <class Format>
class LaneRows {
 public:
  // Of the warpgroup's 32 pairs. Rows two apart share no banks, so gated lanes take the even pairs first.
  __device__ __forceinline__ static int pair(bool gated) {
    const int g = threadIdx.x % 32 / 4;
    return threadIdx.x / 32 % 4 * warp_pairs + (gated ? g % 4 * 2 + g / 4 : g);
  }

  __device__ __forceinline__ LaneRows(const Boxes& boxes, bool gated, int group_in_box = 0)
      : swapped_(!Chunk<Format>::aligned && !gated && boxes.period_bits < 2 && (threadIdx.x & 8) != 0) {
    const int period_bits = Chunk<Format>::aligned ? 0 : boxes.period_bits;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = gated ? pair(true) : 2 * pair(false) + (swapped_ ? 1 - side : side);
      const int residue = row & ((1 << period_bits) - 1);
      const int box = (gated ? side << period_bits : 0) + residue;
      offsets_[side] = box * boxes.bytes +
                       (group_in_box * boxes.rows + (row >> period_bits)) * Chunk<Format>::pitch +
                       residue * boxes.row_bytes % 16;
    }
  }

  __device__ __forceinline__ uint2 addresses(uint32_t stage, int chunk) const {
    const auto address = [&](uint32_t offset) {
      if constexpr (Chunk<Format>::bytes % 16 == 0) return stage + offset;
      return stage + ((offset & ~15U) | ((offset + chunk * Chunk<Format>::bytes) & 15U));
    };
    return {address(offsets_[0]), address(offsets_[1])};
  }

  // Even rows that start alike within 16 bytes would have their words in the same few banks. So half of the
  // lanes take their odd row first. These two put what belongs to each row back in order.
  template <class Value>
  __device__ __forceinline__ void restore_order(Value& first, Value& second) const {
    const Value old = first;
    first = swapped_ ? second : old;
    second = swapped_ ? old : second;
  }
  template <int tokens>
  __device__ __forceinline__ void restore_order(float* sums) const {
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) restore_order(sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
  }

 private:
  bool swapped_;
  uint32_t offsets_[2];
};

}  // namespace gatefuse::cuda
