// Reads and writes of values whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backends/cuda/view.h"
#include "base/half.h"

namespace gatefuse::cuda {

__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

__device__ __forceinline__ uint32_t pack_bfloats(float low, float high) {
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ __forceinline__ float2 unpack_halves(uint32_t pair) {
  return __half22float2(bit_cast<half2>(pair));
}

__device__ __forceinline__ float2 unpack_bfloats(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ __forceinline__ float load(const char* row, Type type, int index) {
  if (type == Type::f32) return reinterpret_cast<const float*>(row)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[index];
  return type == Type::f16 ? half_to_float(bits) : bfloat_to_float(bits);
}

__device__ __forceinline__ void store(char* row, Type type, int index, float value) {
  if (type == Type::f32) {
    reinterpret_cast<float*>(row)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(row)[index] =
        type == Type::f16 ? pack_halves(value, 0) : pack_bfloats(value, 0);
  }
}

// These two read past L1, so they may come before await_previous_kernel if an earlier kernel wrote the value.
__device__ __forceinline__ float load_early(const char* row, Type type, int index) {
  if (type == Type::f32) return __ldcg(reinterpret_cast<const float*>(row) + index);
  const uint16_t bits = __ldcg(reinterpret_cast<const uint16_t*>(row) + index);
  return type == Type::f16 ? half_to_float(bits) : bfloat_to_float(bits);
}

__device__ __forceinline__ int64_t load_id(const char* row, Type type, int index) {
  if (type == Type::i32) return __ldcg(reinterpret_cast<const int*>(row) + index);
  return __ldcg(reinterpret_cast<const long long*>(row) + index);
}

// Where four neighbouring values of a view start. The index is a multiple of 4.
struct Place {
  const char* row;
  int index;
};

static __device__ __noinline__ float4 load_four_singly(const char* row, Type type, int index, int columns) {
  const auto one = [&](int i) { return index + i < columns ? load(row, type, index + i) : 0.0F; };
  return {one(0), one(1), one(2), one(3)};
}

// Loads the runs at place(0) to place(count - 1), with zeros past the end of a row. The type is tested once,
// so that all loads are in flight together.
template <int count, class Locate>
__device__ __forceinline__ void load_fours(const View& view, float4 (&values)[count], Locate place) {
  if (!view.vectors) {
#pragma unroll
    for (int i = 0; i < count; ++i)
      values[i] = load_four_singly(place(i).row, view.type, place(i).index, view.columns);
  } else if (view.type == Type::f32) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Place at = place(i);
      values[i] = at.index < view.columns ? *reinterpret_cast<const float4*>(at.row + int64_t{at.index} * 4)
                                          : float4{};
    }
  } else {
    uint2 pairs[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Place at = place(i);
      pairs[i] =
          at.index < view.columns ? *reinterpret_cast<const uint2*>(at.row + int64_t{at.index} * 2) : uint2{};
    }
    const auto unpack = [&](auto unpack_pair) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float2 low = unpack_pair(pairs[i].x);
        const float2 high = unpack_pair(pairs[i].y);
        values[i] = {low.x, low.y, high.x, high.y};
      }
    };
    if (view.type == Type::f16) {
      unpack([](uint32_t pair) { return unpack_halves(pair); });
    } else {
      unpack([](uint32_t pair) { return unpack_bfloats(pair); });
    }
  }
}

__device__ __forceinline__ float4 load_four(const View& view, const char* row, int index) {
  float4 values[1];
  load_fours(view, values, [&](int) { return Place{row, index}; });
  return values[0];
}

// Writes nothing past the end of the row.
__device__ __forceinline__ void store_four(const View& view, char* row, int index, float4 value) {
  if (index >= view.columns) return;
  if (!view.vectors) {
    store(row, view.type, index, value.x);
    if (index + 1 < view.columns) store(row, view.type, index + 1, value.y);
    if (index + 2 < view.columns) store(row, view.type, index + 2, value.z);
    if (index + 3 < view.columns) store(row, view.type, index + 3, value.w);
  } else if (view.type == Type::f32) {
    *reinterpret_cast<float4*>(row + int64_t{index} * 4) = value;
  } else {
    *reinterpret_cast<uint2*>(row + int64_t{index} * 2) =
        view.type == Type::f16 ? uint2{pack_halves(value.x, value.y), pack_halves(value.z, value.w)}
                               : uint2{pack_bfloats(value.x, value.y), pack_bfloats(value.z, value.w)};
  }
}

}  // namespace gatefuse::cuda
