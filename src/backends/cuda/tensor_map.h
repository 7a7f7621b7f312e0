// Describes a tensor of 16-bit values to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <array>

#include "backends/cuda/runtime.h"

namespace gatefuse::cuda {

// The driver's function is looked up at run time, so that nothing links to the driver.
inline auto tensor_map_encoder() {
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
  return encode;
}

// Axes go from the innermost, which has no stride. What lies outside the tensor is not read, and lands as 0.
template <size_t rank>
CUtensorMap tensor_map(void* data, const std::array<cuuint64_t, rank>& sizes,
                       const std::array<cuuint64_t, rank - 1>& strides,
                       const std::array<cuuint32_t, rank>& box, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  std::array<cuuint32_t, rank> steps{};
  steps.fill(1);
  CUtensorMap map;
  const CUresult result = tensor_map_encoder()(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes.data(), strides.data(), box.data(),
      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail(Status::device_error, "cuda: cannot describe a tensor: error ", static_cast<int>(result));
  return map;
}

}  // namespace gatefuse::cuda
