// A warp's products: one span of 16 rows with that of a tile.
#pragma once

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/stream/integer_rows.cuh"
#include "backends/cuda/matmul/strip/operands.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda::strip {

// `multiply` takes the addresses of the lane's two rows. It gives the sums
// of the first row with tokens 2j and 2j + 1, and then those of the second.
template <class Format>
class SpanProducts {
  static_assert(Format::block_values == span_values);

 public:
  __device__ __forceinline__ explicit SpanProducts(const TileOperands& right) : right_(right) {
    if constexpr (Format::has_minimum) find_means();
  }

  __device__ __forceinline__ float4 multiply(uint2 addresses) const {
    const int j = threadIdx.x % 4;
    IntegerRow<Format> rows[2] = {{fresh(addresses.x), j}, {fresh(addresses.y), j}};
    float minimums[4] = {};
    if constexpr (Format::has_minimum) {
      const uint32_t left[4] = {rows[0].minimum_multipliers(0), rows[1].minimum_multipliers(0),
                                rows[0].minimum_multipliers(1), rows[1].minimum_multipliers(1)};
#pragma unroll
      for (const uint2 part : means_) multiply_f16(minimums, left, part.x, part.y);
    }
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < 16; ++step) {
      uint32_t left[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (step % 4 == 0 && i < 2) rows[i].begin(step / 4);
        left[i] = rows[i % 2].operand(step / 4, step % 4 * 2 + i / 2);
      }
      multiply_f16(sums[step % 2], left, right_.words[2 * step], right_.words[2 * step + 1]);
    }
    const auto total = [&](int i) {
      const float2 factors = rows[i / 2].factors();
      const float sum = (sums[0][i] + sums[1][i]) * (factors.x * (1 / (subnormal_unit * multiplier_boost)));
      if constexpr (!Format::has_minimum) return sum;
      return fmaf(minimums[i], factors.y * -(formats::group_values / subnormal_unit), sum);
    };
    return right_.restore({total(0), total(1), total(2), total(3)});
  }

 private:
  // The matrix units add up each of the lane's four groups, with the activations as the left operand.
  __device__ __forceinline__ void find_means() {
    constexpr float share = 1.0F / formats::group_values;
    const int column = threadIdx.x % 32 / 4 - 2 * (threadIdx.x % 4);
    float halves[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t selector = column == i / 4 ? pack_halves(share, share) : 0;
      multiply_f16(halves[i / 2 % 2], right_.words + 4 * i, selector, selector);
    }
    float means[4];  // of quarters 0, 2, 1 and 3
#pragma unroll
    for (int i = 0; i < 4; ++i) means[i] = halves[i / 2][i % 2] + halves[i / 2][i % 2 + 2];
    means_[0] = {pack_halves(means[0], means[1]), pack_halves(means[2], means[3])};
    const float2 first = unpack_halves(means_[0].x);
    const float2 second = unpack_halves(means_[0].y);
    means_[1] = {pack_halves(means[0] - first.x, means[1] - first.y),
                 pack_halves(means[2] - second.x, means[3] - second.y)};
  }

  const TileOperands& right_;
  // In f16, and what that drops. The minimums nearly cancel the codes' mean, which would magnify a rounding.
  uint2 means_[2];
};

}  // namespace gatefuse::cuda::strip
