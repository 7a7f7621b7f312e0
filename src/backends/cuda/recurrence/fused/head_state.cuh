// A block that keeps one head's state in registers. A warp has 16 columns, with eight lanes for every four.
#pragma once

#include "backends/cuda/recurrence/fused/token.cuh"

namespace gatefuse::cuda::delta::head_state {

inline constexpr int size = usual_size;
inline constexpr int threads = 2 * size;
inline constexpr int warps = threads / 32;
inline constexpr int blocks_at_once = 2;  // on a multiprocessor
inline constexpr int parts = 8;
inline constexpr int own_rows = size / parts;

// One token, in shared memory.
struct Convolved {
  float4 q_and_k[2][size / 4];
  float4 v[size / 4];
};

__device__ __forceinline__ float sum_of_parts(float value) {
#pragma unroll
  for (int distance = 32 / parts; distance < 32; distance *= 2)
    value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

__device__ __forceinline__ float4 sum_of_parts(float4 value) {
  return {sum_of_parts(value.x), sum_of_parts(value.y), sum_of_parts(value.z), sum_of_parts(value.w)};
}

__device__ __forceinline__ float element(float4 value, int index) {
  return index == 0 ? value.x : index == 1 ? value.y : index == 2 ? value.z : value.w;
}

// Takes one token into the state, and gives the lane's four results. One pass reads the state with both q
// and k: the new state's product with q is the old one's, plus the correction times k . q.
__device__ __forceinline__ float4 advance(float4 (&state)[own_rows], const Convolved& shared, int quad,
                                          int part, float kept, float strength, const Arguments& arguments) {
  float4 recalled{};
  float4 read{};
  float3 dots{};
#pragma unroll
  for (int i = 0; i < own_rows / 4; ++i) {
    const float4 q = shared.q_and_k[0][i * parts + part];
    const float4 k = shared.q_and_k[1][i * parts + part];
    dots = {add_dot(dots.x, q, q), add_dot(dots.y, k, k), add_dot(dots.z, q, k)};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      recalled = add_scaled(recalled, state[4 * i + j], element(k, j));
      read = add_scaled(read, state[4 * i + j], element(q, j));
    }
  }
  const float q_factor = rsqrtf((sum_of_parts(dots.x) + arguments.eps) * arguments.q.columns);
  const float k_factor = rsqrtf(sum_of_parts(dots.y) + arguments.eps);
  const float4 correction =
      add_scaled(shared.v[quad], sum_of_parts(recalled), -kept * k_factor) * (strength * k_factor);
  const float4 result = add_scaled(sum_of_parts(read) * kept, correction, sum_of_parts(dots.z)) * q_factor;
#pragma unroll
  for (int i = 0; i < own_rows; ++i)
    state[i] =
        add_scaled(state[i] * kept, correction, element(shared.q_and_k[1][i / 4 * parts + part], i % 4));
  return result;
}

}  // namespace gatefuse::cuda::delta::head_state
