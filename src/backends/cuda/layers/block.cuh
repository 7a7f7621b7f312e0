// What the warps of a block have in common: their barriers, the queue of stages, and the strips of a product.
#pragma once

#include "backends/cuda/layers/stages.h"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda::layers {

__device__ __forceinline__ Memory& block_memory() {
  extern __shared__ __align__(128) char layers_memory[];
  return *reinterpret_cast<Memory*>(layers_memory);
}

// [strip][place][worker]. They are zeros between stages.
__device__ __forceinline__ float* block_sums() { return reinterpret_cast<float*>(&block_memory() + 1); }

__device__ __forceinline__ void synchronize_workers() { synchronize_some(1, Block::worker_threads); }
__device__ __forceinline__ void synchronize_copiers() { synchronize_some(2, Block::copier_threads); }
__device__ __forceinline__ void synchronize_team(int team, int warps) {
  synchronize_some(8 + team, 32 * warps);
}

// The warp that routes tells the copiers, and does not wait for them, since they may be waiting for room.
// Their answer keeps it from telling them twice before they have listened.
__device__ __forceinline__ void announce_choices() { arrive_with_some(3, Block::copier_threads + 32); }
__device__ __forceinline__ void await_choices() {
  synchronize_some(3, Block::copier_threads + 32);
  arrive_with_some(4, Block::copier_threads + 32);
}
__device__ __forceinline__ void await_answer() { synchronize_some(4, Block::copier_threads + 32); }

// By one warp, as one group of asynchronous copies.
__device__ __forceinline__ void fetch_stage(const Arguments& arguments, int index,
                                            Stage (&queue)[queued_stages]) {
  const uint32_t to = shared_address(queue + index % queued_stages);
  const auto* from = reinterpret_cast<const char*>(arguments.stages + index);
  if (index < arguments.stage_count) {
#pragma unroll 1
    for (int offset = threadIdx.x % 32 * 16; offset < sizeof(Stage); offset += 32 * 16)
      copy_16_async(to + offset, from + offset);
  }
  commit_copies();
}

// A bay's barriers: for its bytes, and for the units that are done with them.
__device__ __forceinline__ uint32_t full_barrier(const Memory& memory, int bay) {
  return shared_address(memory.barriers[bay]);
}
__device__ __forceinline__ uint32_t empty_barrier(const Memory& memory, int bay) {
  return full_barrier(memory, bay) + 8;
}
inline constexpr int empty_arrivals = Block::most_parcel_units + 1;

// The word that says which of the block's units a bay holds or awaits. It has the first one's low 20 bits.
struct Label {
  uint32_t word;

  __device__ __forceinline__ static Label of(uint32_t first_unit, int units, uint32_t format,
                                             uint32_t parity) {
    return {first_unit << 12 | format << 6 | parity << 5 | units};
  }
  __device__ __forceinline__ uint32_t index_of(uint32_t unit) const {
    return ((unit << 12) - (word & ~0xFFFU)) >> 12;
  }
  __device__ __forceinline__ Type format() const { return static_cast<Type>(word >> 6 & 63); }
  __device__ __forceinline__ uint32_t parity() const { return word >> 5 & 1; }  // of the bay's barriers
  __device__ __forceinline__ uint32_t units() const { return word & 31; }
};

struct Strip {
  int slot;
  int first_row;
  int rows;

  // The block's strip of that index.
  __device__ __forceinline__ Strip(const Matrix& matrix, int index) {
    const int strip = blockIdx.x + index * gridDim.x - matrix.first_strip;
    slot = matrix.slot_strips.quotient(strip);
    first_row = (strip - slot * matrix.slot_strips.divisor) * matrix.strip_rows;
    rows = min(matrix.rows - first_row, matrix.strip_rows);
  }
};

}  // namespace gatefuse::cuda::layers
