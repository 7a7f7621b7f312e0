// Brings one round of a token block's weights into shared memory.
#pragma once

#include "backends/cuda/matmul/token/arguments.h"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"

namespace gatefuse::cuda {

template <class Format>
class Round {
 public:
  static constexpr int span_bytes = Chunk<Format>::per_span * Chunk<Format>::bytes;

  // `experts` has one entry for each of the block's slots, negative for an empty one.
  __device__ __forceinline__ Round(const TokenArguments& arguments, const int* experts, int slots,
                                   int first_row, uint32_t memory)
      : weights_(arguments.weights),
        rounds_(arguments.rounds),
        experts_(experts),
        all_slots_(slots),
        first_row_(first_row),
        memory_(memory) {}

  __device__ __forceinline__ bool advance() {
    first_span_ += rounds_.spans;
    if (first_span_ < weights_.spans) return true;
    first_span_ = 0;
    first_slot_ += rounds_.slots;
    return first_slot_ < all_slots_;
  }

  // One warp's share of the round. `spans` is 0 or less if it has none.
  struct Share {
    int slot;
    int first_span;
    int spans;
    uint32_t address;  // of its first span in the first panel's row `row`, before any shift
  };
  __device__ __forceinline__ Share share(int warp, int row) const {
    const int slot = warp * rounds_.warp_reciprocal >> 8;
    const int span = (warp - slot * rounds_.slot_warps) * rounds_.warp_spans;
    const int spans = min(min(rounds_.spans, weights_.spans - first_span_) - span, rounds_.warp_spans);
    return {first_slot_ + slot, first_span_ + span, slot < slots() ? spans : 0,
            memory_ + 2 * slot * rounds_.panel_bytes + row * rounds_.pitch + span * span_bytes};
  }

  // Where the share starts in that row of both panels.
  __device__ __forceinline__ uint2 addresses(Share share, int expert, int row) const {
    const auto shift = [&](int side) {
      return Chunk<Format>::aligned ? 0 : shift_of(source(expert, side, rounds_.packed ? 0 : row));
    };
    return {share.address + shift(0), share.address + rounds_.panel_bytes + shift(1)};
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // By one warp. The barrier's phase ends when all has landed.
  __device__ __forceinline__ void copy_in_bulk(uint32_t barrier) const {
    const uint64_t policy = cache_policy(rounds_.read_once);
    for_each_run(threadIdx.x, 32, [&](uint32_t to, const char* from, int bytes) {
      const int shift = shift_of(from);
      expect_bytes(barrier, round_up(shift + bytes, 16));
      copy_bulk(to, from - shift, round_up(shift + bytes, 16), barrier, policy);
    });
    __syncwarp();
    arrive_if(threadIdx.x == 0, barrier);
  }
#endif

  // By all threads, as one group of asynchronous copies.
  __device__ __forceinline__ void copy_in_pieces() const {
    const int lane = threadIdx.x % 32;
    for_each_run(threadIdx.x / 32, blockDim.x / 32, [&](uint32_t to, const char* from, int bytes) {
      if (weights_.whole_pieces) {
        const int shift = shift_of(from);
#pragma unroll 2
        for (int i = 16 * lane; i < shift + bytes; i += 512) stream_16_async(to + i, from - shift + i);
      } else {
#pragma unroll 2
        for (int i = lane; i < bytes; i += 32) write_shared_8(to + i, from[i]);
      }
    });
    commit_copies();
  }

 private:
  __device__ __forceinline__ int slots() const { return min(rounds_.slots, all_slots_ - first_slot_); }

  __device__ __forceinline__ const char* source(int expert, int side, int row) const {
    const Side& rows = weights_.sides[side];
    return rows.data + expert * rows.expert_stride + (first_row_ + row) * rows.stride +
           int64_t{first_span_} * span_bytes;
  }

  // A run keeps its offset from a multiple of 16, unless it is copied byte by byte.
  __device__ __forceinline__ int shift_of(const char* from) const {
    return weights_.whole_pieces ? static_cast<int>(reinterpret_cast<uintptr_t>(from) & 15) : 0;
  }

  // Calls copy(to, from, bytes) for every `step`th run of neighbouring bytes.
  template <class Copy>
  __device__ __forceinline__ void for_each_run(int first, int step, Copy copy) const {
    const int row_bits = rounds_.packed ? 0 : 3;
    const auto bytes = static_cast<int>(
        min(weights_.row_bytes - int64_t{first_span_} * span_bytes, int64_t{rounds_.spans * span_bytes}));
#pragma unroll 1
    for (int run = first; run < 2 * slots() << row_bits; run += step) {
      const int panel = run >> row_bits;
      const int row = run - (panel << row_bits);
      const int expert = experts_[first_slot_ + panel / 2];
      const int rows = min(weights_.sides[panel % 2].rows - first_row_, warp_pairs);
      if (expert < 0 || row >= rows) continue;
      copy(memory_ + panel * rounds_.panel_bytes + row * rounds_.pitch, source(expert, panel % 2, row),
           rounds_.packed ? rows * bytes : bytes);
    }
  }

  const Weights& weights_;
  const Rounds& rounds_;
  const int* experts_;
  int all_slots_;
  int first_row_;
  uint32_t memory_;
  int first_slot_ = 0;
  int first_span_ = 0;
};

}  // namespace gatefuse::cuda
