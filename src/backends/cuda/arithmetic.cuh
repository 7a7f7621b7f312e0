// Small pieces of arithmetic that several kernels share.
#pragma once

#include <cstdint>

#include "ops/activation.h"

namespace gatefuse::cuda {

inline constexpr uint32_t all_lanes = 0xFFFFFFFFU;

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
__device__ __forceinline__ float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

__device__ __forceinline__ float4 add_scaled(float4 sum, float4 value, float factor) {
  return {fmaf(value.x, factor, sum.x), fmaf(value.y, factor, sum.y), fmaf(value.z, factor, sum.z),
          fmaf(value.w, factor, sum.w)};
}

__device__ __forceinline__ float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Ignores NaN.
__device__ __forceinline__ float raise_peak(float peak, float4 value) {
  return fmaxf(fmaxf(peak, fmaxf(fabsf(value.x), fabsf(value.y))), fmaxf(fabsf(value.z), fabsf(value.w)));
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

__device__ __forceinline__ int sum_through_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(all_lanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

// Of values that are not negative.
__device__ __forceinline__ float warp_peak(float value) {
  return __uint_as_float(__reduce_max_sync(all_lanes, __float_as_uint(value)));
}

// The power of two that brings values up to a peak just below 2^14, where f16 holds them with all its
// precision. This is how f16 operands serve values of any size.
struct Range {
  uint32_t exponent = 14;  // the peak's, biased; kept where both powers are normal numbers

  __device__ __forceinline__ static Range of(float peak) {
    return {min(max(__float_as_uint(peak) >> 23, 14U), 254U)};
  }
  __device__ __forceinline__ float factor() const { return __uint_as_float((267 - exponent) << 23); }
  __device__ __forceinline__ float inverse() const { return __uint_as_float((exponent - 13) << 23); }
};

__device__ __forceinline__ float logistic(float value) { return __fdividef(1.0F, 1.0F + __expf(-value)); }

template <ActivationKind kind>
__device__ __forceinline__ float activate(const Activation& activation, float gate, float up) {
  if constexpr (kind == ActivationKind::swiglu) {
    return gate * logistic(gate) * up;
  } else if constexpr (kind == ActivationKind::situ) {
    return activation.gate_cap * tanhf(__fdividef(gate, activation.gate_cap)) * logistic(gate) *
           activation.up_cap * tanhf(__fdividef(up, activation.up_cap));
  } else if constexpr (kind == ActivationKind::swiglu_clamped) {
    // Comparisons, unlike fminf, let NaN through.
    const float limit = activation.limit;
    gate = gate > limit ? limit : gate;
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return gate * logistic(activation.alpha * gate) * (up + 1);
  } else {
    // The other kinds share this copy of every epilogue. (1 + tanh(z)) / 2 = logistic(2z)
    const bool plain = activation.kind == ActivationKind::glu;
    const float opening = logistic(plain ? gate : gate * fmaf(gate * gate, 0.0713548163F, 1.5957691216F));
    return (plain ? 1 : gate) * (activation.kind == ActivationKind::bilinear ? 1 : opening) * up;
  }
}

// Calls `body` with the activation as a function of (gate, up), so that its loops test the kind only once.
template <class Body>
__device__ __forceinline__ void with_activation(const Activation& activation, Body body) {
  using Kind = ActivationKind;
  if (activation.kind == Kind::swiglu) {
    body([&](float gate, float up) { return activate<Kind::swiglu>(activation, gate, up); });
  } else if (activation.kind == Kind::swiglu_clamped) {
    body([&](float gate, float up) { return activate<Kind::swiglu_clamped>(activation, gate, up); });
  } else if (activation.kind != Kind::situ) {
    body([&](float gate, float up) { return activate<Kind::geglu>(activation, gate, up); });
  } else {
    body([&](float gate, float up) { return activate<Kind::situ>(activation, gate, up); });
  }
}

}  // namespace gatefuse::cuda
