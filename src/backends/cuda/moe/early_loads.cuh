#pragma once

#include "backends/cuda/access.cuh"

namespace gatefuse::cuda {

// Like load_four, and past L1 like load_early. A view that is left out gives zeros.
__device__ __forceinline__ float4 load_four_early(const View& view, const char* row, int index) {
  const auto one = [&](int i) {
    return index + i < view.columns ? load_early(row, view.type, index + i) : 0.0F;
  };
  if (index >= view.columns) return {};
  if (view.vectors && view.type == Type::f32) return __ldcg(reinterpret_cast<const float4*>(row) + index / 4);
  return {one(0), one(1), one(2), one(3)};
}

}  // namespace gatefuse::cuda
