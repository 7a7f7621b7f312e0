// The norm and the rotation of heads, of which each lane of a group holds eight values.
#pragma once

#include "backends/cuda/rows/quads.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ void turn(float& first, float& second, float2 angle) {
  const float turned = fmaf(first, angle.x, -(second * angle.y));
  second = fmaf(first, angle.y, second * angle.x);
  first = turned;
}

// A lane's two quads of `batch` heads. Each step tests its options once for them all.
template <int batch>
struct LaneHeads {
  float4 values[batch][2];

  template <class Change>
  __device__ __forceinline__ void each(Change change) {
#pragma unroll
    for (int i = 0; i < batch; ++i) change(values[i][0], values[i][1], i);
  }

  __device__ __forceinline__ void normalize(int lanes, bool is_used, float inverse_size, float eps) {
    float squares[batch];
    each([&](float4 a, float4 b, int i) { squares[i] = is_used ? add_dot(add_dot(0, a, a), b, b) : 0.0F; });
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& sum : squares) sum += __shfl_xor_sync(all_lanes, sum, distance);
    }
    each([&](float4& a, float4& b, int i) {
      const float inverse = inverse_rms(squares[i], inverse_size, eps);
      a = a * inverse;
      b = b * inverse;
    });
  }

  __device__ __forceinline__ void rotate(const float2 (&angles)[4], bool interleaved) {
    if (interleaved) {
      each([&](float4& a, float4& b, int) {
        turn(a.x, a.y, angles[0]);
        turn(a.z, a.w, angles[1]);
        turn(b.x, b.y, angles[2]);
        turn(b.z, b.w, angles[3]);
      });
    } else {
      each([&](float4& a, float4& b, int) {
        turn(a.x, b.x, angles[0]);
        turn(a.y, b.y, angles[1]);
        turn(a.z, b.z, angles[2]);
        turn(a.w, b.w, angles[3]);
      });
    }
  }
};

}  // namespace gatefuse::cuda
