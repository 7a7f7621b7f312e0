// The step that all matmul kernels repeat: decode one chunk of 8 pairs of rows.
#pragma once

#include "backends/cuda/matmul/fast_decoders.cuh"

namespace gatefuse::cuda {

// For a format of wide range, each of a lane's two rows is decoded relative to its largest value so far.
template <class Format>
struct RowRanges {
  Range sides[2];
  bool lasting = false;  // over many chunks, so that most of them change nothing

  __device__ __forceinline__ float factor(int side) const {
    return Format::wide_range ? sides[side].factor() : 1.0F;
  }
  __device__ __forceinline__ float inverse(int side) const {
    return Format::wide_range ? sides[side].inverse() * operand_unit<Format> : 1.0F;
  }

  // Calls rescale(first, second) with what the earlier sums must be multiplied by, if a row's range grows.
  template <class Rescale>
  __device__ __forceinline__ void widen(float first_peak, float second_peak, Rescale rescale) {
    if (lasting && !any_grows(first_peak, second_peak)) return;
    const float first_change = widen_side(0, row_peak(first_peak));
    const float second_change = widen_side(1, row_peak(second_peak));
    if (lasting || __any_sync(all_lanes, first_change * second_change != 1.0F))
      rescale(first_change, second_change);
  }

  // The same from the rows' decoders. Only a range that seems to grow is worth a look for blocks of zeros.
  template <class Rescale>
  __device__ __forceinline__ void widen(RowDecoder<Format>& first, RowDecoder<Format>& second,
                                        Rescale rescale) {
    if constexpr (Format::quantized) {
      if (!any_grows(first.peak(), second.peak())) return;
      // The shuffles hide the wait for that look.
      const bool may_have_zeros = first.may_have_zeros() | second.may_have_zeros();
      float2 peaks{row_peak(first.peak()), row_peak(second.peak())};
      if (__any_sync(all_lanes, may_have_zeros)) {
        first.drop_zeros();
        second.drop_zeros();
        peaks = {row_peak(first.peak()), row_peak(second.peak())};
      }
      rescale(widen_side(0, peaks.x), widen_side(1, peaks.y));
    } else {
      widen(first.peak(), second.peak(), rescale);
    }
  }

  __device__ __forceinline__ bool any_grows(float first_peak, float second_peak) const {
    const auto exceeds = [&](int side, float peak) {
      return __float_as_uint(peak) >> 23 > sides[side].exponent;
    };
    return __any_sync(all_lanes, exceeds(0, first_peak) || exceeds(1, second_peak));
  }

  // Among the four lanes that share a row.
  __device__ __forceinline__ static float row_peak(float peak) {
    peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 1));
    return fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 2));
  }

  __device__ __forceinline__ float widen_side(int side, float peak) {
    const float old_inverse = sides[side].inverse();
    sides[side].exponent = max(sides[side].exponent, Range::of(peak).exponent);
    return sides[side].factor() * old_inverse;
  }
};

// Calls multiply(first_step, operands) with the left operands of `steps` products, of which a quarter has
// four, and before that rescale(first, second) if a row's range grows. `rows` are the addresses of this
// lane's two rows in shared memory. Only their first `values` count, and the others decode as 0.
template <int steps, class Format, class Rescale, class Multiply>
__device__ __forceinline__ void decode_chunk(uint2 rows, int values, RowRanges<Format>& ranges,
                                             Rescale rescale, Multiply multiply) {
  const int j = threadIdx.x % 4;
  RowDecoder<Format> first(fresh(rows.x), j, values);
  RowDecoder<Format> second(fresh(rows.y), j, values);
  if constexpr (Format::wide_range) ranges.widen(first, second, rescale);
#pragma unroll
  for (int step = 0; step < 4 * Chunk<Format>::quarters; step += steps) {
    if (step % 4 == 0) {
      first.begin(step / 4, ranges.factor(0));
      second.begin(step / 4, ranges.factor(1));
    }
    uint32_t operands[4 * steps];
#pragma unroll
    for (int i = 0; i < 4 * steps; ++i) {
      const int index = step % 4 * 2 + i / 2;
      operands[i] = i % 2 == 0 ? first.operand(step / 4, index) : second.operand(step / 4, index);
    }
    multiply(step, operands);
  }
}

}  // namespace gatefuse::cuda
