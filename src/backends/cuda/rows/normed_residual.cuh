// What the kernels of residual_norm share.
#pragma once

#include "backends/cuda/rows/forms.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ void prefetch_row(const View& view, int index) {
  const int64_t offset = 128 * threadIdx.x;
  if (offset < int64_t{view.columns} * value_bytes(view.type)) prefetch_to_l2(view.row(index) + offset);
}

const char* queue_normed_residual(Launcher& launcher, const ResidualNorm& operation);  // the fused form

}  // namespace gatefuse::cuda
