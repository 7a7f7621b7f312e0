// Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs.
#pragma once

#include <cstdint>

namespace gatefuse::cuda {

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Every kernel calls this before it writes anything, or reads what the kernel before it wrote. It lets the
// next kernel start only afterwards, so a kernel that has started knows that all but its direct predecessor
// have finished. While stages are being timed, the first block's `thread` notes in `clock` when the kernel
// before it ended.
__device__ __forceinline__ void await_previous_kernel(uint64_t* clock, uint32_t thread = 0) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
  if (clock != nullptr && threadIdx.x == thread && (blockIdx.x | blockIdx.y | blockIdx.z) == 0)
    *clock = nanoseconds();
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

// Code that runs for the first time takes about twice as long. So a kernel that starts early rehearses: it
// runs what follows its wait once without effect. This keeps the compiler from giving that pass a copy of its
// own.
__device__ __forceinline__ int unforeseen(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// It also keeps the compiler from putting a calculation off until after the wait.
template <class Value>
__device__ __forceinline__ Value* unforeseen(Value* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// For a block without work, which makes room for later kernels. If its kernel has yet to wait, one block
// does, so that it does not end before the one before it.
__device__ __forceinline__ void leave_idle(bool has_yet_to_wait, uint64_t* clock) {
  if (has_yet_to_wait && blockIdx.x == 0) await_previous_kernel(clock);
}

// Lets the next kernel start before this one has waited, which hides its launch behind a short kernel. What
// that kernel reads before its own wait must then come from no kernel that may still run.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Safe at any time, since L2 is coherent.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace gatefuse::cuda
