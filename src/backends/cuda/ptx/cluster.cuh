// From sm_90 on, the blocks of a cluster run at the same time and read each other's shared memory. Before
// that, every block is a cluster of its own.
#pragma once

#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define GATEFUSE_CLUSTER(blocks)
#else
#define GATEFUSE_CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#endif

namespace gatefuse::cuda {

__device__ __forceinline__ uint32_t cluster_size() {
  uint32_t size = 1;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
#endif
  return size;
}

// Also orders the accesses to shared memory.
__device__ __forceinline__ void synchronize_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// The same object in the shared memory of another block, which must still be running.
template <class Object>
__device__ __forceinline__ const Object& in_block(const Object& own, [[maybe_unused]] uint32_t rank) {
  const Object* address = &own;
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
#endif
  return *address;
}

}  // namespace gatefuse::cuda
