// The running softmax, on sums as the matrix units lay them out: value i of a lane belongs to its row
// i / 2 % 2, and to column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/attention/items.cuh"

namespace gatefuse::cuda::attention {

// Finite, so that a row that has seen no key makes no NaN.
inline constexpr float no_peak = -1e30F;

__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

template <Type type>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  return type == Type::f16 ? pack_halves(low, high) : pack_bfloats(low, high);
}

// Weights, as the left operand of the next product.
template <Type type, int count>
__device__ __forceinline__ void pack_all(const float (&values)[count], uint32_t (&pairs)[count / 2]) {
#pragma unroll
  for (int i = 0; i < count / 2; ++i) pairs[i] = pack<type>(values[2 * i], values[2 * i + 1]);
}

template <int count>
__device__ __forceinline__ void hide_keys(float (&scores)[count], int first_key, const Span (&visible)[2]) {
  const int own_key = first_key + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const int column = i / 4 * 8 + i % 2;
    const Span& span = visible[i / 2 % 2];
    if (column < span.begin - own_key || column >= span.end - own_key) scores[i] = -INFINITY;
  }
}

template <int count>
__device__ __forceinline__ void scale_rows(float (&values)[count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] = __fmul_rn(values[i], factors[i / 2 % 2]);
}

template <int count>
__device__ __forceinline__ void clear(float (&values)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] = 0;
}

struct RunningSoftmax {
  float peaks[2] = {no_peak, no_peak};
  float sums[2] = {0, 0};  // of this lane's weights
  float factors[2];        // by which the last tile changed the weights before it

  // Turns a tile's scores into weights.
  template <int count>
  __device__ __forceinline__ void weigh(float (&scores)[count], float scale) {
    // The peak follows the scores only once a weight would pass 2^8, so most tiles need no rescaling.
    constexpr float slack = 8;
    // Beyond this, the rounding of peak * scale would show in the weights.
    constexpr float largest_offset = 256;
    float offsets[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row];
      float odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < count; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      float peak = fmaxf(even, odd);
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 2));
      const float rise = __fmul_rn(peak - peaks[row], scale);
      factors[row] = rise > slack ? power_of_two(-rise) : 1.0F;
      if (rise > slack) peaks[row] = peak;
      offsets[row] = __fmul_rn(peaks[row], scale);
    }
    if (__any_sync(all_lanes, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > largest_offset)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool far = fabsf(offsets[row]) > largest_offset;
        const float shift = far ? peaks[row] : 0.0F;
#pragma unroll
        for (int i = 0; i < count / 2; ++i) scores[i / 2 * 4 + 2 * row + i % 2] -= shift;
        if (far) offsets[row] = 0;
      }
    }
    float added[2];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = i / 2 % 2;
      scores[i] = power_of_two(fmaf(scores[i], scale, -offsets[row]));
      added[row] = i == 2 * row ? scores[i] : added[row] + scores[i];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sums[row] = fmaf(sums[row], factors[row], added[row]);
  }

  template <int count>
  __device__ __forceinline__ void rescale(float (&values)[count]) const {
    if (__any_sync(all_lanes, factors[0] != 1.0F || factors[1] != 1.0F)) scale_rows(values, factors);
  }

  // The row's peak and its whole sum. The whole warp calls this.
  __device__ __forceinline__ float2 summary(int row) const {
    const float sum = sums[row] + __shfl_xor_sync(all_lanes, sums[row], 1);
    return {peaks[row], sum + __shfl_xor_sync(all_lanes, sum, 2)};
  }
};

// Joins the result for more keys to a total. Every path does it with these very roundings.
struct Join {
  float old_factor;
  float new_factor;

  __device__ __forceinline__ Join(float2& total, float2 part, float scale) {
    const float peak = fmaxf(total.x, part.x);
    old_factor = power_of_two(__fmul_rn(total.x - peak, scale));
    new_factor = power_of_two(__fmul_rn(part.x - peak, scale));
    total = {peak, (*this)(total.y, part.y)};
  }

  __device__ __forceinline__ float operator()(float total, float part) const {
    return fmaf(part, new_factor, __fmul_rn(total, old_factor));
  }
};

// Four columns of one row.
struct Piece {
  float2 summary = {no_peak, 0};
  float4 values = {0, 0, 0, 0};

  __device__ __forceinline__ void add(const Piece& part, float scale) {
    const Join join(summary, part.summary, scale);
    values = {join(values.x, part.values.x), join(values.y, part.values.y), join(values.z, part.values.z),
              join(values.w, part.values.w)};
  }
};

}  // namespace gatefuse::cuda::attention
