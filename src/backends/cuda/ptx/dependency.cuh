// Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs.
#pragma once

#include <cstdint>

namespace gatefuse::cuda {

// Every kernel calls this before it writes anything, or reads what the kernel before it wrote. It lets the
// next kernel start only afterwards, so a kernel that has started knows that all but its direct predecessor
// have finished. While stages are being timed, the first block's `thread` notes in `clock` when the kernel
// before it ended.
__device__ __forceinline__ void await_previous_kernel(uint64_t* clock, uint32_t thread = 0) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
  if (clock != nullptr && threadIdx.x == thread && (blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    *clock = nanoseconds;
  }
}

// Brings the arguments into the constant cache. Otherwise each of their lines would miss after the wait.
template <class Arguments>
__device__ __forceinline__ void touch_arguments(const Arguments& arguments) {
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Arguments) / 4; i += 8)
    mixed += reinterpret_cast<const uint32_t*>(&arguments)[i];
  if (mixed == 0x9E3779B9U) __nanosleep(0);  // a use that the compiler cannot remove
}

// Lets the next kernel start before this one has waited, which hides its launch behind a short kernel. What
// that kernel reads before its own wait must then come from no kernel that may still run.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Only for what no running kernel writes.
__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Safe at any time, since L2 is coherent.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace gatefuse::cuda
