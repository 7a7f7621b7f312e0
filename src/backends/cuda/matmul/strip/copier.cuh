// Brings a strip block's weights into shared memory.
#pragma once

#include "backends/cuda/matmul/strip/items.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"

namespace gatefuse::cuda::strip {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Copies a team's strips, one after the other. A panel is one run of bytes, or else one for each row, and the
// members share those out, since a warp starts one copy at a time. A run keeps its offset from a multiple
// of 16.
template <class Format>
class StripCopier {
 public:
  __device__ __forceinline__ static int runs(const Arguments& arguments) {
    return arguments.staging.packed ? 1 : warp_pairs;
  }

  __device__ __forceinline__ StripCopier(const Arguments& arguments, const Items& items, uint32_t first_item,
                                         int member)
      : arguments_(arguments),
        items_(items),
        first_run_(arguments.spans - 1 - member),
        left_(first_run_ < runs(arguments) ? static_cast<int>(items.end - first_item) : 0),
        position_(first_item) {}

  __device__ __forceinline__ void copy_next(uint32_t stage, uint32_t barrier) {
    if (left_ <= 0) return;
    const Staging& staging = arguments_.staging;
    const int side = threadIdx.x % 2;
    const int run = first_run_ + threadIdx.x % 32 / 2 * arguments_.spans;
    const bool goes_straight = keeps_shift && position_ < straight_end_;
    if (!goes_straight) {
      for (; position_ >= arguments_.bands; position_ -= arguments_.bands) ++tile_;
      // The last strip may have fewer rows.
      straight_end_ = min(arguments_.bands, position_ + arguments_.bands - 1 - items_.band(tile_, position_));
    }
    if (run < runs(arguments_)) {
      if (goes_straight) {
        from_ += arguments_.teams * arguments_.strip_rows * arguments_.weights.sides[side].stride;
      } else {
        locate(side, run);
      }
      arrive_and_expect(barrier, bytes_);
      if (bytes_ > 0) {
        copy_bulk(stage + side * staging.panel_bytes + run * staging.pitch, from_, bytes_, barrier,
                  read_once_policy());
      }
    }
    __syncwarp();
    position_ += arguments_.teams;
    left_ -= arguments_.teams;
  }

 private:
  // From one strip to the next.
  static constexpr bool keeps_shift = Format::block_bytes % 2 == 0;

  __device__ __forceinline__ void locate(int side, int run) {
    const Weights& weights = arguments_.weights;
    const auto row_bytes = static_cast<int>(weights.row_bytes);
    const int row = items_.band(tile_, position_) * arguments_.strip_rows + run;
    const char* from = weights.start(side, items_.expert(tile_)) + row * weights.sides[side].stride;
    const int shift = Chunk<Format>::aligned ? 0 : reinterpret_cast<uintptr_t>(from) & 15;
    const int rows = min(weights.sides[side].rows - row, arguments_.staging.packed ? warp_pairs : 1);
    from_ = from - shift;
    bytes_ = rows > 0 ? (shift + rows * row_bytes + 15) & ~15 : 0;
  }

  const Arguments& arguments_;
  const Items& items_;
  uint32_t first_run_;
  int left_;      // the block's items from the next one on
  int position_;  // in the tile
  int tile_ = 0;
  int straight_end_ = 0;  // up to this position, a run is the one before it, moved on by some rows
  const char* from_ = nullptr;
  int bytes_ = 0;
};

#endif

}  // namespace gatefuse::cuda::strip
