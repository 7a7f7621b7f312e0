// How blocks hand values to each other. A word of the mail starts as a NaN that no result is, and is written
// once. So a reader repeats its load until it finds something else, and nobody needs a flag or a fence.
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/ptx/relaxed.cuh"

namespace gatefuse::cuda::layers {

inline constexpr uint32_t missing_bits = 0xFFFFFFFFU;

__device__ __forceinline__ float missing() { return __uint_as_float(missing_bits); }
__device__ __forceinline__ float4 missing_four() { return {missing(), missing(), missing(), missing()}; }

__device__ __forceinline__ bool is_missing(float value) { return __float_as_uint(value) == missing_bits; }
__device__ __forceinline__ bool is_missing(float4 values) {
  return max(max(__float_as_uint(values.x), __float_as_uint(values.y)),
             max(__float_as_uint(values.z), __float_as_uint(values.w))) == missing_bits;
}

// That one NaN becomes another.
__device__ __forceinline__ float as_mail(float value) {
  return __uint_as_float(min(__float_as_uint(value), missing_bits - 1));
}
__device__ __forceinline__ float4 as_mail(float4 values) {
  return {as_mail(values.x), as_mail(values.y), as_mail(values.z), as_mail(values.w)};
}

__device__ __forceinline__ void post(float* to, float value) { store_relaxed(to, as_mail(value)); }
__device__ __forceinline__ void post(float* to, float4 values) {
  store_relaxed(reinterpret_cast<float4*>(to), as_mail(values));
}

// By a whole warp. Loads the values that are missing from address(i), all at once, until none is.
template <class Value, int count, class Address>
__device__ __forceinline__ void collect(Value (&values)[count], Address address) {
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (is_missing(values[i])) values[i] = load_relaxed(reinterpret_cast<const Value*>(address(i)));
    }
    bool lacks = false;
#pragma unroll
    for (int i = 0; i < count; ++i) lacks |= is_missing(values[i]);
    if (!__any_sync(all_lanes, lacks)) return;
  }
}

// By one thread, which has made a first try.
template <class Value>
__device__ __forceinline__ Value collect_one(Value value, const float* address) {
  while (is_missing(value)) value = load_relaxed(reinterpret_cast<const Value*>(address));
  return value;
}

}  // namespace gatefuse::cuda::layers
