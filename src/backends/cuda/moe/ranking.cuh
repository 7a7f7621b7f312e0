// The parts of the routing rule in ops/route.h that both ways of selecting experts share.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/moe/arguments.h"

namespace gatefuse::cuda {

// Integers in the order of the floats. All are above 0, which marks an entry that is out of the running.
__device__ __forceinline__ uint32_t rank_key(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0F);
  return bits ^ (static_cast<int>(bits) >> 31 | 0x80000000U);
}

__device__ __forceinline__ float from_rank_key(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int>(~key) >> 31 | 0x80000000U));
}

__device__ __forceinline__ float warp_largest(float value) {
  return from_rank_key(__reduce_max_sync(all_lanes, rank_key(value)));
}

__device__ __forceinline__ float with_bias(float value, const View& bias, int expert) {
  return bias.data != nullptr ? value + load(bias.data, bias.type, expert) : value;
}

__device__ __forceinline__ float finite_logit(float logit) {
  return isfinite(logit) ? logit : logit > 0 ? half_max : -half_max;
}

__device__ __forceinline__ float sigmoid_score(float logit) { return __frcp_rn(1 + expf(-logit)); }

// By one warp: fills in the weights that go with the ids.
__device__ __forceinline__ void weigh_choices(const RoutingArguments& routing, const float* scores,
                                              Choices& choices) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  float chosen[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    chosen[i] = lane + 32 * i < routing.top_k ? scores[choices.ids[lane + 32 * i]] : 0.0F;
  const float factor = routing.normalize
                           ? routing.scale * __frcp_rn(fmaxf(warp_sum(chosen[0] + chosen[1]), 0x1p-14F))
                           : routing.scale;
#pragma unroll
  for (int i = 0; i < 2; ++i) choices.weights[lane + 32 * i] = chosen[i] * factor;
  __syncwarp();
}

// By one warp.
__device__ __forceinline__ void write_choices(const View& ids, const View& weights, int token,
                                              const Choices& choices) {
  for (int i = threadIdx.x % 32; i < max_top_k; i += 32) {
    if (i < ids.columns) reinterpret_cast<int*>(ids.row(token))[i] = choices.ids[i];
    if (i < weights.columns) reinterpret_cast<float*>(weights.row(token))[i] = choices.weights[i];
  }
}

}  // namespace gatefuse::cuda
