// The step that both matmul kernels repeat: decode one span of 8 pairs of rows.
#pragma once

#include "backends/cuda/matmul/row_decoder.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"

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
// rescale(first, second) whenever a row's range grows.
template <class Format, class Ring, class Rescale, class Multiply>
__device__ __forceinline__ void decode_span(Ring& ring, RowRanges<Format>& ranges, Rescale rescale,
                                            Multiply multiply) {
  using Shape = Chunk<Format>;
  const int j = threadIdx.x % 4;
#pragma unroll 1
  for (int chunk = 0; chunk < Shape::per_span; ++chunk) {
    const uint2 addresses = ring.oldest();
    const RowDecoder<Format> first(addresses.x, j);
    const RowDecoder<Format> second(addresses.y, j);
    if constexpr (Format::wide_range) {
      const float first_change = ranges.widen(0, first.peak());
      const float second_change = ranges.widen(1, second.peak());
      if (__any_sync(all_lanes, first_change * second_change != 1.0F)) rescale(first_change, second_change);
    }
#pragma unroll
    for (int quarter = 0; quarter < Shape::quarters; ++quarter) {
      uint32_t rows[2][8];
      first.decode(quarter, ranges.factor(0), rows[0]);
      second.decode(quarter, ranges.factor(1), rows[1]);
      uint32_t operands[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) operands[i] = rows[i % 2][i / 2];
      multiply(chunk + quarter, operands);
    }
    ring.refill();
  }
}

}  // namespace gatefuse::cuda
