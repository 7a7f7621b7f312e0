// For a kernel that lets the next one start only when its own loads near their end.
#pragma once

#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

// As await_previous_kernel, if it `releases`. Otherwise release_next_kernel follows later.
__device__ __forceinline__ void await_and_release_if(bool releases, uint64_t* clock = nullptr,
                                                     uint32_t thread = 0) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (releases) release_next_kernel();
  if (clock != nullptr && threadIdx.x == thread && (blockIdx.x | blockIdx.y | blockIdx.z) == 0)
    *clock = nanoseconds();
}

}  // namespace gatefuse::cuda
