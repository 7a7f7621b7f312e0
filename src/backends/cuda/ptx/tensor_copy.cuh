// Hopper's bulk copies of boxes out of a tensor, which complete on a barrier in shared memory.
#pragma once

#include "backends/cuda/tensor_map.h"

namespace gatefuse::cuda {

// A box is 64 values of `box_rows` rows along the second axis, and lands swizzled as wgmma reads it.
inline CUtensorMap tensor_map(void* data, const std::array<cuuint64_t, 4>& sizes,
                              const std::array<cuuint64_t, 3>& strides, cuuint32_t box_rows) {
  return tensor_map<4>(data, sizes, strides, {64, box_rows, 1, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Arrives, and makes the phase also wait for that many bytes.
__device__ __forceinline__ void arrive_and_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, int4 corner, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], [%6];" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#endif

}  // namespace gatefuse::cuda
