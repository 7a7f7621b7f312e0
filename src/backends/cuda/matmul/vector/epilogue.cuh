// A vector block's outputs, and its rows of floats. Place 16r + 8s + g is row g of side s of the block's
// strip r.
#pragma once

#include "backends/cuda/matmul/vector/copier.cuh"
#include "backends/cuda/moe/normed_input.cuh"

namespace gatefuse::cuda {

// Calls body(matrix, row, its place among the sums) for the block's rows of floats.
template <class Body>
__device__ __forceinline__ void for_float_rows(const VectorArguments& arguments, Body body) {
  int strips_before = 0;
#pragma unroll 1
  for (int index = 0; index < arguments.matrix_count; ++index) {
    const Share share(arguments, index);
    if (share.matrix.has_floats) {
      const Strip strip = share.strip(0);
      const Side& rows = share.matrix.weights.sides[0];
      const View matrix{const_cast<char*>(rows.data),
                        {rows.stride},
                        share.matrix.format,
                        share.matrix.weights.columns,
                        true};
#pragma unroll 1
      for (int row = 0; row < strip.rows; ++row)
        body(matrix, matrix.row(strip.first_row + row), strips_before * VectorBlock::strip_sums + row);
    }
    strips_before += share.strips();
  }
}

// By one warp.
__device__ __forceinline__ void prefetch_float_rows(const VectorArguments& arguments) {
  for_float_rows(arguments, [](const View& matrix, const char* row, int /*place*/) {
    prefetch_row(matrix, row, 0, INT_MAX, threadIdx.x % 32, 32);
  });
}

// A block has a row or two of floats at most, which it multiplies in f32, straight from memory.
__device__ __forceinline__ void multiply_float_rows(const VectorArguments& arguments, float* sums) {
  const int thread = threadIdx.x;
  for_float_rows(arguments, [&](const View& matrix, const char* row, int place) {
    constexpr int batch = 2;
    const auto* x = reinterpret_cast<const float4*>(arguments.matrices[0].x.data);
    const auto* norm = reinterpret_cast<const float4*>(arguments.norm_weight.data);
    float sum = 0;
#pragma unroll 1
    for (int first = thread; 4 * first < matrix.columns; first += batch * copier_threads) {
      float4 values[batch];
      float4 factors[batch];
      float4 weights[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int index = min(first + i * copier_threads, matrix.columns / 4 - 1);
        values[i] = x[index];
        factors[i] = norm != nullptr ? norm[index] : float4{1, 1, 1, 1};
      }
      load_fours(matrix, weights, [&](int i) { return Place{row, 4 * (first + i * copier_threads)}; });
#pragma unroll
      for (int i = 0; i < batch; ++i) sum = add_dot(sum, values[i] * factors[i], weights[i]);
    }
    sum = warp_sum(sum);
    if (thread % 32 == 0) sums[place + thread / 32 * 2 * warp_pairs] = sum;
  });
}

__device__ __forceinline__ VectorOutput locate_output(const VectorArguments& arguments, int place) {
  int strip_index = place / (2 * warp_pairs);
  int index = arguments.combines ? arguments.matrix_count - 1 : 0;
#pragma unroll 1
  for (; index < arguments.matrix_count && strip_index >= Share(arguments, index).strips(); ++index)
    strip_index -= Share(arguments, index).strips();
  if (index == arguments.matrix_count) return {};
  const Share share(arguments, index);
  const VectorMatrix& matrix = share.matrix;
  const Strip strip = share.strip(strip_index);
  const int own_row = arguments.gated ? place % warp_pairs : place % (2 * warp_pairs);
  if (own_row >= strip.rows) return {};

  const int row = strip.first_row + own_row;
  return {matrix.out.row(0, strip.slot) + int64_t{row} * (matrix.out.type == Type::f32 ? 4 : 2), row,
          static_cast<int16_t>(index), static_cast<int16_t>(strip.slot)};
}

__device__ __forceinline__ void load_addends(const VectorArguments& arguments, const Choices& chosen,
                                             int place, VectorOutput& output) {
  if (output.address == nullptr) return;
  const View& residual = arguments.combination.residual;
  const int row = output.row;
  const float old = residual.data != nullptr ? load(residual.data, residual.type, row) : 0;
  const VectorMatrix& matrix = arguments.matrices[output.matrix];
  const View& bias = matrix.biases[place / warp_pairs % 2];
  const int slots = bias.data == nullptr ? 0 : arguments.combines ? matrix.slots : 1;
#pragma unroll 1
  for (int first = 0; first < slots; first += 4) {
    VectorSlot four[4];
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      four[i] = VectorSlot::of(arguments, matrix, chosen, output.slot + min(first + i, slots - 1));
      values[i] = load(bias.row(max(four[i].expert, 0)), bias.type, row);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < slots && four[i].expert >= 0) output.bias += four[i].weight * values[i];
    }
  }
  output.residual = old;
}

// By whole warps, once all sums are there. A rehearsal stores nothing.
__device__ __forceinline__ void finish_output(const VectorArguments& arguments, const VectorOutput& output,
                                              const float* sums, const VectorMemory& memory, bool is_live) {
  const int place = threadIdx.x;
  const float* parts = sums + place / (2 * warp_pairs) * VectorBlock::strip_sums + place % (2 * warp_pairs);
  float sum = 0;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < VectorBlock::multipliers; ++i) {
    sum += is_live ? parts[i * 2 * warp_pairs] : 0;
    squares += is_live ? memory.squares[i] : 0;
  }
  if (arguments.norm_weight.data != nullptr)
    sum *= rsqrtf(__fdividef(squares, arguments.norm_weight.columns) + arguments.eps);
  sum += output.bias;
  if (arguments.gated) {
    const float up = __shfl_xor_sync(all_lanes, sum, warp_pairs);
    with_activation(arguments.activation, [&](auto activate) { sum = activate(sum, up); });
  }
  if (is_live && output.address != nullptr && !(arguments.gated && place / warp_pairs % 2 == 1))
    store(output.address, arguments.matrices[0].out.type, 0,
          fmaf(sum, arguments.combination.scale, output.residual));
}

}  // namespace gatefuse::cuda
