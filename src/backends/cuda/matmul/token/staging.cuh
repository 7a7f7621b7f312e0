// Brings one round of a token block's weights into shared memory, as [strip][slot][panel][row].
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/matmul/token/arguments.h"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/guarded_copy.cuh"

namespace gatefuse::cuda {

template <class Format>
struct Round {
  static constexpr int span_bytes = Chunk<Format>::per_span * Chunk<Format>::bytes;

  const TokenArguments& arguments;
  const int* experts;  // of the block's slots; negative for an empty one
  int all_slots;
  int first_row;
  uint32_t memory;
  int first_slot = 0;
  int first_span = 0;

  __device__ __forceinline__ bool advance() {
    first_span += arguments.rounds.spans;
    if (first_span < arguments.weights.spans) return true;
    first_span = 0;
    first_slot += arguments.rounds.slots;
    return first_slot < all_slots;
  }

  __device__ __forceinline__ int row_bits() const { return arguments.rounds.staging.packed ? 0 : 3; }
  __device__ __forceinline__ int slots() const { return min(arguments.rounds.slots, all_slots - first_slot); }
  __device__ __forceinline__ int spans() const {
    return min(arguments.rounds.spans, arguments.weights.spans - first_span);
  }

  // That a warp has in this round.
  __device__ __forceinline__ int units(Rounds::Role role) const {
    const int step = arguments.rounds.slot_step;
    if (step == 0) return min(spans() - role.first_span, arguments.rounds.warp_units);
    int count = 0;
#pragma unroll
    for (int unit = 0; unit < most_warp_units; ++unit) count += role.slot + unit * step < slots() ? 1 : 0;
    return count;
  }

  // Where a row's part of the round starts in shared memory. The slot counts from the round's first.
  __device__ __forceinline__ uint32_t address(int strip, int slot, int side, int row) const {
    const uint32_t start = place(strip, slot, side, row);
    if constexpr (Chunk<Format>::aligned) return start;
    return start + shift_of(arguments.weights.sides[side].data +
                            offset(strip, side, arguments.rounds.staging.packed ? 0 : row));
  }

  // Neighbouring bytes of the weights: a panel or a row. `bytes` is 0 or less for one that does not exist.
  struct Run {
    int parcel;
    int slot;
    int side;
    uint32_t to;
    int64_t offset;  // from the start of the expert's side
    int bytes;
  };

  // The lane's run among those of the parcels from `first` on. It does not depend on the experts.
  __device__ __forceinline__ Run lane_run(int first) const {
    return run((2 * first << row_bits()) + threadIdx.x % 32);
  }

  // By one warp, from lane_run(0). A parcel's barrier counts its runs in bulk, and else the lanes. Copies
  // beyond what the memory can serve would only queue up, and every load, store and instruction fetch of the
  // multiprocessor would wait behind them.
  template <bool bulk>
  __device__ __forceinline__ void copy(Run own, uint32_t barriers, uint32_t parity) const {
    const int parcels = arguments.rounds.strips * arguments.rounds.slots;
    const int batch = 16 >> row_bits();
#pragma unroll 1
    for (int first = 0;; own = lane_run(first)) {
      const char* from = source(own);
      const int shift = shift_of(from);
      const int bytes = from != nullptr ? shift + own.bytes : 0;
#pragma unroll 1
      for (int parcel = first; parcel < min(first + batch, parcels); ++parcel) {
        const uint32_t barrier = barriers + 8 * parcel;
        const int earlier = parcel - arguments.rounds.parcels_under_way;
        if (earlier >= 0) await_phase(barriers + 8 * earlier, parity);
        if constexpr (!bulk) {
          copy_in_pieces(2 * (parcel - first) << row_bits(), own.to, from - shift, bytes, barrier);
        } else if (own.parcel == parcel) {
          copy_in_bulk(own.to, from - shift, round_up(bytes, 16), barrier);
        }
        __syncwarp();
      }
      if ((first += batch) >= parcels) return;
    }
  }

 private:
  __device__ __forceinline__ static void copy_in_bulk(uint32_t to, const char* from, int bytes,
                                                      uint32_t barrier) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    arrive_and_expect(barrier, bytes);
    if (bytes > 0) copy_bulk(to, from, bytes, barrier, read_once_policy());
#endif
  }

  // A parcel, whose runs the lanes from `first_lane` on have found. Half a warp takes each side.
  __device__ __forceinline__ void copy_in_pieces(int first_lane, uint32_t own_to, const char* own_from,
                                                 int own_bytes, uint32_t barrier) const {
    constexpr int batch = 8;
    const bool whole_pieces = arguments.weights.whole_pieces;
    const int start = threadIdx.x % 16 * (whole_pieces ? 16 : 1);
#pragma unroll 1
    for (int row = 0; row < 1 << row_bits(); ++row) {
      const int lane = first_lane + (threadIdx.x / 16 % 2 << row_bits()) + row;
      uint32_t to = __shfl_sync(all_lanes, own_to, lane) + start;
      const char* from =
          reinterpret_cast<const char*>(__shfl_sync(all_lanes, reinterpret_cast<uintptr_t>(own_from), lane)) +
          start;
      int left = __shfl_sync(all_lanes, own_bytes, lane) - start;
      if (whole_pieces) {
#pragma unroll 1
        for (; left > 0; left -= 256 * batch, to += 256 * batch, from += 256 * batch) {
#pragma unroll
          for (int i = 0; i < batch; ++i) stream_16_async_if(256 * i < left, to + 256 * i, from + 256 * i);
        }
      } else {
#pragma unroll 1
        for (; left > 0; left -= 16 * batch, to += 16 * batch, from += 16 * batch) {
          char bytes[batch];
#pragma unroll
          for (int i = 0; i < batch; ++i) bytes[i] = 16 * i < left ? from[16 * i] : 0;
#pragma unroll
          for (int i = 0; i < batch; ++i) {
            if (16 * i < left) write_shared_8(to + 16 * i, bytes[i]);
          }
        }
      }
    }
    whole_pieces ? arrive_after_copies(barrier) : arrive(barrier);
  }

  __device__ __forceinline__ uint32_t place(int strip, int slot, int side, int row) const {
    const Rounds& rounds = arguments.rounds;
    return memory + (2 * (strip * rounds.slots + slot) + side) * rounds.staging.panel_bytes +
           row * rounds.staging.pitch;
  }

  __device__ __forceinline__ int64_t offset(int strip, int side, int row) const {
    return (first_row + strip * arguments.strip_rows + row) * arguments.weights.sides[side].stride +
           int64_t{first_span} * span_bytes;
  }

  // Null if there is nothing to copy.
  __device__ __forceinline__ const char* source(const Run& run) const {
    const int expert = run.bytes > 0 ? experts[first_slot + run.slot] : -1;
    return expert >= 0 ? arguments.weights.start(run.side, expert) + run.offset : nullptr;
  }

  // A run keeps its offset from a multiple of 16, which is the same in every expert, unless it is copied byte
  // by byte.
  __device__ __forceinline__ int shift_of(const char* from) const {
    return arguments.weights.whole_pieces ? static_cast<int>(reinterpret_cast<uintptr_t>(from) & 15) : 0;
  }

  __device__ __forceinline__ Run run(int index) const {
    const Rounds& rounds = arguments.rounds;
    const Weights& weights = arguments.weights;
    const int row = index & ((1 << row_bits()) - 1);
    const int side = (index >> row_bits()) % 2;
    const int parcel = index >> row_bits() >> 1;
    const int strip = parcel * rounds.slot_reciprocal >> 12;
    const int slot = parcel - strip * rounds.slots;
    const int rows = min(weights.sides[side].rows - first_row - strip * arguments.strip_rows, warp_pairs);
    const auto bytes = static_cast<int>(
        min(weights.row_bytes - int64_t{first_span} * span_bytes, int64_t{rounds.spans * span_bytes}));
    return {parcel,
            slot,
            side,
            place(strip, slot, side, row),
            offset(strip, side, row),
            slot >= slots() || row >= rows ? 0
            : rounds.staging.packed        ? rows * bytes
                                           : bytes};
  }
};

}  // namespace gatefuse::cuda
