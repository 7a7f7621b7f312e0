// Calls of the CUDA runtime, with its errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace gatefuse::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next check of this runtime would see it again
  fail(error == cudaErrorMemoryAllocation ? Status::out_of_memory : Status::device_error, "cuda: cannot ",
       action, ": ", cudaGetErrorString(error));
}

// Makes a GPU the thread's current one, and gives the caller its own back.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index) : index_(index) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != index) check(cudaSetDevice(index), "select the device");
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace gatefuse::cuda
