// One span of a tile's activations, as the right operands of a warp's 16 products.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/matmul/stream/arguments.h"

namespace gatefuse::cuda {

// Lane (g, j) holds group j of each quarter of token g.
struct TileOperands {
  uint32_t words[32];
  float2 scales;  // that restore tokens 2j and 2j + 1, whose sums this lane gets

  // From a row of activations that a kernel has rounded, or a negative one.
  __device__ __forceinline__ void load(const Activations& x, int row, int span) {
    const int j = threadIdx.x % 4;
    const auto* from =
        reinterpret_cast<const uint32_t*>(x.values + int64_t{row} * x.row_values + span * span_values) + j;
#pragma unroll
    for (int i = 0; i < 32; ++i) words[i] = row >= 0 ? from[4 * i] : 0;
    const int rows[2] = {__shfl_sync(all_lanes, row, 8 * j), __shfl_sync(all_lanes, row, 8 * j + 4)};
    scales = {rows[0] >= 0 ? x.scales[rows[0]] : 0, rows[1] >= 0 ? x.scales[rows[1]] : 0};
  }

  // `row` is null for a token that the tile lacks. With a norm, it returns the squares of token g's span.
  __device__ __forceinline__ float load(const StreamArguments& arguments, const char* row, int span) {
    const int j = threadIdx.x % 4;
    const int first = row != nullptr ? span * span_values : arguments.x.columns;
    const auto index = [&](int step) {
      return first + group_of(Order::interleaved, step / 4, j) * formats::group_values + step % 4 * 4;
    };
    const auto over_token = [](float value, auto join) {
      value = join(value, __shfl_xor_sync(all_lanes, value, 1));
      return join(value, __shfl_xor_sync(all_lanes, value, 2));
    };
    float4 values[16];
    const View& x = arguments.x;
    // The launch has made sure of aligned runs, and of an f32 weight.
    View aligned = x;
    aligned.vectors = true;
    load_fours(aligned, values, [&](int step) { return Place{row, index(step)}; });
    float squares = 0;
    if (const auto* weights = reinterpret_cast<const float4*>(arguments.norm_weight.data)) {
#pragma unroll
      for (int step = 0; step < 16; ++step) {
        squares = add_dot(squares, values[step], values[step]);
        if (index(step) < x.columns) values[step] = values[step] * __ldg(weights + index(step) / 4);
      }
      squares = over_token(squares, [](float a, float b) { return a + b; });
    }
    float peak = 0;
#pragma unroll
    for (const float4 value : values) peak = raise_peak(peak, value);
    const Range range = Range::of(over_token(peak, [](float a, float b) { return fmaxf(a, b); }));
#pragma unroll
    for (int step = 0; step < 16; ++step) {
      const float4 scaled = values[step] * range.factor();
      words[2 * step] = pack_halves(scaled.x, scaled.z);
      words[2 * step + 1] = pack_halves(scaled.y, scaled.w);
    }
    scales = {__shfl_sync(all_lanes, range.inverse(), 8 * j),
              __shfl_sync(all_lanes, range.inverse(), 8 * j + 4)};
    return squares;
  }
};

}  // namespace gatefuse::cuda
