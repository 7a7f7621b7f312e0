#pragma once

#include "backends/cuda/layers/block.cuh"
#include "backends/cuda/layers/mail.cuh"

namespace gatefuse::cuda::layers {

// One of the warps that compute.
struct Worker {
  const Arguments& arguments;
  Memory& memory;
  int warp;
  int stage = 0;

  // The first warps finish a product, so the last ones are the first to be given other work.
  __device__ __forceinline__ int from_the_last() const { return Block::workers - 1 - warp; }
  __device__ __forceinline__ float* mail(int place) const { return arguments.mail + place; }
  // Each stage has its own use for it, and reads it no more after its last barrier.
  template <class Object>
  __device__ __forceinline__ Object* scratch() const {
    return reinterpret_cast<Object*>(reinterpret_cast<char*>(&memory) + arguments.scratch_offset);
  }
};

}  // namespace gatefuse::cuda::layers
