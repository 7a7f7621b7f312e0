// The step that all matmul kernels repeat: decode one chunk of 8 pairs of rows.
#pragma once

#include "backends/cuda/matmul/row_decoder.cuh"

namespace gatefuse::cuda {

// For a format of wide range, each of a lane's two rows is decoded relative to its largest value so far.
template <class Format>
struct RowRanges {
  Range sides[2];

  __device__ __forceinline__ float factor(int side) const {
    return Format::wide_range ? sides[side].factor() : 1.0F;
  }
  __device__ __forceinline__ float inverse(int side) const {
    return Format::wide_range ? sides[side].inverse() : 1.0F;
  }

  // Returns what the side's earlier sums must be multiplied by.
  __device__ __forceinline__ float widen(int side, float peak) {
    peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 2));
    const float old_inverse = sides[side].inverse();
    sides[side].exponent = max(sides[side].exponent, Range::of(peak).exponent);
    return sides[side].factor() * old_inverse;
  }
};

// Calls multiply(quarter, operands) with the left operands of four products, and before that
// rescale(first, second) if a row's range grows. `rows` are the addresses of this lane's two rows in shared
// memory. Only their first `values` count, and the others decode as 0.
template <class Format, class Rescale, class Multiply>
__device__ __forceinline__ void decode_chunk(uint2 rows, int values, RowRanges<Format>& ranges,
                                             Rescale rescale, Multiply multiply) {
  const int j = threadIdx.x % 4;
  const RowDecoder<Format> first(fresh(rows.x), j, values);
  const RowDecoder<Format> second(fresh(rows.y), j, values);
  if constexpr (Format::wide_range) {
    const float first_change = ranges.widen(0, first.peak());
    const float second_change = ranges.widen(1, second.peak());
    if (__any_sync(all_lanes, first_change * second_change != 1.0F)) rescale(first_change, second_change);
  }
#pragma unroll
  for (int quarter = 0; quarter < Chunk<Format>::quarters; ++quarter) {
    uint32_t decoded[2][8];
    first.decode(quarter, ranges.factor(0), decoded[0]);
    second.decode(quarter, ranges.factor(1), decoded[1]);
    uint32_t operands[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) operands[i] = decoded[i % 2][i / 2];
    multiply(quarter, operands);
  }
}

}  // namespace gatefuse::cuda
