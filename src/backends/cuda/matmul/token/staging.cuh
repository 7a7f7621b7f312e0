// Brings one round of a token block's weights into shared memory, as [strip][slot][panel][row].
#pragma once

#include "backends/cuda/matmul/token/arguments.h"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"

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

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The lane's run among those of the parcels from `first` on. It does not depend on the experts.
  __device__ __forceinline__ Run lane_run(int first) const {
    return run((2 * first << row_bits()) + threadIdx.x % 32);
  }

  // By one warp, from lane_run(0). A parcel's barrier counts its runs. Copies beyond what the memory can
  // serve would only queue up, and every load, store and instruction fetch of the multiprocessor would wait
  // behind them.
  __device__ __forceinline__ void copy_in_bulk(Run own, uint32_t barriers, uint32_t parity) const {
    const uint64_t policy = read_once_policy();
    const int parcels = arguments.rounds.strips * arguments.rounds.slots;
    const int batch = 16 >> row_bits();
#pragma unroll 1
    for (int first = 0;; own = lane_run(first)) {
      const char* from = source(own);
      const int shift = shift_of(from);
      const int bytes = from != nullptr ? round_up(shift + own.bytes, 16) : 0;
      const uint32_t barrier = barriers + 8 * own.parcel;
#pragma unroll 1
      for (int parcel = first; parcel < min(first + batch, parcels); ++parcel) {
        const int earlier = parcel - arguments.rounds.parcels_under_way;
        if (earlier >= 0) await_phase(barriers + 8 * earlier, parity);
        if (own.parcel == parcel) {
          arrive_and_expect(barrier, bytes);
          if (bytes > 0) copy_bulk(own.to, from - shift, bytes, barrier, policy);
        }
        __syncwarp();
      }
      if ((first += batch) >= parcels) return;
    }
  }
#endif

  // By all warps that multiply, as one group of asynchronous copies.
  __device__ __forceinline__ void copy_in_pieces() const {
    const int lane = threadIdx.x % 32;
    const int runs = 2 * arguments.rounds.strips * slots() << row_bits();
#pragma unroll 1
    for (int index = threadIdx.x / 32; index < runs;
         index += arguments.rounds.teams * arguments.rounds.team_warps) {
      const Run own = run(index);
      const char* from = source(own);
      if (from == nullptr) continue;
      if (arguments.weights.whole_pieces) {
        const int shift = shift_of(from);
#pragma unroll 2
        for (int i = 16 * lane; i < shift + own.bytes; i += 512)
          stream_16_async(own.to + i, from - shift + i);
      } else {
#pragma unroll 2
        for (int i = lane; i < own.bytes; i += 32) write_shared_8(own.to + i, from[i]);
      }
    }
    commit_copies();
  }

 private:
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
