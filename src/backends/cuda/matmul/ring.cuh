// Rings of stages in shared memory, each stage with a barrier for "full" and one for "empty".
#pragma once

#include "backends/cuda/ptx/barrier.cuh"

namespace gatefuse::cuda {

// One thread's position in a ring.
class Ring {
 public:
  __device__ __forceinline__ Ring(uint32_t barriers, uint32_t memory, int stages, int stage_bytes,
                                  int step = 1)
      : barriers_(barriers), memory_(memory), stages_(stages), stage_bytes_(stage_bytes), step_(step) {}

  __device__ __forceinline__ void initialize(int stage, int writers, int readers) const {
    initialize_barrier(barriers_ + 16 * stage, writers);
    initialize_barrier(barriers_ + 16 * stage + 8, readers);
  }

  __device__ __forceinline__ uint32_t stage() const { return memory_ + stage_ * stage_bytes_; }
  __device__ __forceinline__ uint32_t full() const { return barriers_ + 16 * stage_; }
  __device__ __forceinline__ void await_empty() const { await_phase(full() + 8, parity_ ^ 1); }
  __device__ __forceinline__ void await_full() const { await_phase(full(), parity_); }

  // By a whole warp, which counts as one reader.
  __device__ __forceinline__ void release() {
    __syncwarp();
    arrive_if(threadIdx.x % 32 == 0, full() + 8);
    advance();
  }

  __device__ __forceinline__ void advance() {
    const bool wraps = stage_ + step_ == stages_;
    stage_ = wraps ? 0 : stage_ + step_;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  uint32_t barriers_;
  uint32_t memory_;
  int stages_;
  int stage_bytes_;
  int step_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace gatefuse::cuda
