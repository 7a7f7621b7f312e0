// One span of a tile's activations, as the right operands of a warp's 16 products.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/matmul/strip/arguments.h"

namespace gatefuse::cuda::strip {

// Lane (g, j) holds group j of each quarter of token g.
struct TileOperands {
  uint32_t words[32];
  float2 scales;  // that restore tokens 2j and 2j + 1, whose sums this lane gets

  __device__ __forceinline__ float4 restore(float4 sums) const {
    return sums * float4{scales.x, scales.y, scales.x, scales.y};
  }

  // From a row of activations that a kernel has rounded, or a negative one.
  __device__ __forceinline__ void load(const Activations& x, int row, int span) {
    const int j = threadIdx.x % 4;
    const auto* from =
        reinterpret_cast<const uint32_t*>(x.values + int64_t{row} * x.row_values + span * span_values) + j;
#pragma unroll
    for (int i = 0; i < 32; ++i) words[i] = row >= 0 ? from[4 * i] : 0;
    const int rows[2] = {__shfl_sync(all_lanes, row, 8 * j), __shfl_sync(all_lanes, row, 8 * j + 4)};
    scales = {rows[0] >= 0 ? x.scales[rows[0]] : 0, rows[1] >= 0 ? x.scales[rows[1]] : 0};
  }
};

}  // namespace gatefuse::cuda::strip
