// Products that keep nearly f32's accuracy on the matrix units. Each operand is split in two parts, and only
// the product of the two small ones is left out.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/recurrence/fused/chunks.h"

namespace gatefuse::cuda::delta {

// 16 x 8 sums, as the matrix instruction holds them. Two of them side by side are also a left operand.
using Sums = float[4];

__device__ __forceinline__ void split_pair(float first, float second, uint32_t& high, uint32_t& low) {
  high = pack_halves(first, second);
  const float2 rounded = unpack_halves(high);
  low = pack_halves(first - rounded.x, second - rounded.y);
}

struct Left {
  uint32_t high[4];
  uint32_t low[4];

  __device__ __forceinline__ static Left of(const Sums& first, const Sums& second, float factor) {
    Left left;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = (i < 2 ? first : second) + i % 2 * 2;
      split_pair(pair[0] * factor, pair[1] * factor, left.high[i], left.low[i]);
    }
    return left;
  }
};

// sums[i] += left right(i), where right(i) holds the high part and then the low one.
template <int count, class Right>
__device__ __forceinline__ void multiply_split(Sums* sums, const Left& left, Right right) {
  uint4 rights[count];
#pragma unroll
  for (int i = 0; i < count; ++i) rights[i] = right(i);
#pragma unroll
  for (int i = 0; i < count; ++i) multiply_f16(sums[i], left.low, rights[i].x, rights[i].y);
#pragma unroll
  for (int i = 0; i < count; ++i) multiply_f16(sums[i], left.high, rights[i].z, rights[i].w);
#pragma unroll
  for (int i = 0; i < count; ++i) multiply_f16(sums[i], left.high, rights[i].x, rights[i].y);
}

// Operands from a KeyTile in shared memory, by their first row and column.
template <int size>
struct TileReader {
  static constexpr int row_bytes = sizeof(typename KeyTile<size>::Row);
  uint32_t start;

  __device__ __forceinline__ uint32_t at(uint32_t row, uint32_t column) const {
    return start + row * row_bytes + column * 2;
  }
  // 8 rows, to be summed over 16 columns.
  __device__ __forceinline__ uint4 along_rows(int row, int column) const {
    const uint32_t lane = threadIdx.x % 32;
    return load_matrices(at(row + lane % 8, column + (lane & 8) + lane / 16 * size));
  }
  // 8 columns, to be summed over 16 rows.
  __device__ __forceinline__ uint4 along_columns(int row, int column) const {
    const uint32_t lane = threadIdx.x % 32;
    return load_transposed_matrices(at(row + lane % 16, column + lane / 16 * size));
  }
  __device__ __forceinline__ Left left(int row, int column) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint4 high = load_matrices(at(row + lane % 16, column + lane / 16 * 8));
    const uint4 low = load_matrices(at(row + lane % 16, column + lane / 16 * 8 + size));
    return {{high.x, high.y, high.z, high.w}, {low.x, low.y, low.z, low.w}};
  }
};

// What tf32 ignores of a float.
__device__ __forceinline__ float rest_of(float value) {
  return value - __uint_as_float(__float_as_uint(value) & 0xFFFFE000U);
}

// sums += left triangle^T. This one is in tf32, since decay gives the entries any size.
__device__ __forceinline__ void multiply_triangle(Sums* sums, const Sums* left, const Triangle& triangle) {
#pragma unroll
  for (int column = 0; column < Triangle::side; ++column) {
    // The inner indices go in another order than the instruction's, alike in both operands.
    const float4 high{left[column][0], left[column][2], left[column][1], left[column][3]};
    const float4 low{rest_of(high.x), rest_of(high.y), rest_of(high.z), rest_of(high.w)};
#pragma unroll
    for (int row = column; row < Triangle::side; ++row) {
      const float2 right =
          reinterpret_cast<const float2*>(triangle.squares[Triangle::square(row, column)])[threadIdx.x % 32];
      multiply_tf32(sums[row], low, right);
      multiply_tf32(sums[row], high, {rest_of(right.x), rest_of(right.y)});
      multiply_tf32(sums[row], high, right);
    }
  }
}

}  // namespace gatefuse::cuda::delta
