// Barriers in shared memory, at which threads arrive without waiting.
#pragma once

#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda {

// Like __syncthreads for some whole warps, at one of the block's 16 barriers.
__device__ __forceinline__ void synchronize_some(int barrier, int threads) {
  asm volatile("barrier.sync.aligned %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts a whole warp in, which goes on.
__device__ __forceinline__ void arrive_with_some(int barrier, int threads) {
  asm volatile("barrier.arrive.aligned %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void initialize_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(barrier) : "memory");
}

// Without a branch, which would split the warp.
__device__ __forceinline__ void arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred wanted;\n.reg .b64 state;\nsetp.ne.u32 wanted, %1, 0;\n"
      "@wanted mbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(barrier),
      "r"(static_cast<uint32_t>(condition))
      : "memory");
}

// Arrives once this thread's earlier asynchronous copies have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns once the phase of this parity is over. On a new barrier, that holds for parity 1.
__device__ __forceinline__ void await_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred over;\nagain:\n"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
#else
      "mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
      "@!over nanosleep.u32 20;\n"
#endif
      "@!over bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace gatefuse::cuda
