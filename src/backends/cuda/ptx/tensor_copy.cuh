// Hopper's bulk copies of boxes out of a tensor, which complete on a barrier in shared memory.
#pragma once

#include <cuda.h>

#include "backends/cuda/runtime.h"

namespace gatefuse::cuda {

// Describes 16-bit values with four axes, innermost first. A box is 64 values of `box_rows` rows along the
// second axis, and lands swizzled as wgmma reads it. What lies outside the tensor is not read, and lands as
// zeros. The driver's function is looked up at run time, so that nothing links to the driver.
inline CUtensorMap tensor_map(void* data, const cuuint64_t (&sizes)[4], const cuuint64_t (&strides)[3],
                              cuuint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "look into the driver");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
          "look into the driver");
#endif
    if (function == nullptr) fail(Status::device_error, "cuda: the driver has no tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t box[4] = {64, box_rows, 1, 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail(Status::device_error, "cuda: cannot describe a tensor: error ", static_cast<int>(result));
  return map;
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
