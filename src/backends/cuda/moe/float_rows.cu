// A few rows of floats, multiplied in f32 while a larger projection of the same input runs.
//
// That launch has waited for the input before it let this one start, and writes other columns. So this one
// waits only at its end, so that it does not finish first.

#include "backends/cuda/moe/few_tokens.h"
#include "backends/cuda/moe/normed_input.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 128;
constexpr int block_rows = 4;
constexpr int block_tokens = 2;

struct FloatRowsArguments {
  NormedInput input;
  View weights;
  Epilogue epilogue;
  int tokens;
};

// With few registers, it fits beside a block of the stream kernel.
__global__ __launch_bounds__(threads,
                             8) void float_rows_kernel(const __grid_constant__ FloatRowsArguments arguments,
                                                       uint64_t* clock) {
  const NormedInput& input = arguments.input;
  const Epilogue& epilogue = arguments.epilogue;
  const int first_row = block_rows * blockIdx.x;
  const int first_token = block_tokens * blockIdx.y;
  const auto row_of = [&](int i) {
    return arguments.weights.row(min(first_row + i, epilogue.out.columns - 1));
  };
  release_next_kernel();
  prefetch_row(arguments.weights, row_of(threadIdx.x / 32), 0, INT_MAX, threadIdx.x % 32, 32);

  float sums[block_tokens][block_rows + 1] = {};  // and the squares
#pragma unroll 1
  for (int index = 4 * threadIdx.x; index < input.x.columns; index += 4 * threads) {
    const auto four = [&](const char* row) {
      return __ldcg(reinterpret_cast<const float4*>(row) + index / 4);
    };
    float4 values[block_tokens];
#pragma unroll
    for (int token = 0; token < block_tokens; ++token)
      values[token] = four(input.x.row(min(first_token + token, arguments.tokens - 1)));
    const float4 norm = input.norm_weight.data != nullptr ? four(input.norm_weight.data) : float4{1, 1, 1, 1};
    float4 weights[block_rows];
    load_fours(arguments.weights, weights, [&](int i) { return Place{row_of(i), index}; });
#pragma unroll
    for (int token = 0; token < block_tokens; ++token) {
      sums[token][block_rows] = add_dot(sums[token][block_rows], values[token], values[token]);
#pragma unroll
      for (int i = 0; i < block_rows; ++i)
        sums[token][i] = add_dot(sums[token][i], values[token] * norm, weights[i]);
    }
  }
  __shared__ float4 of_warps[block_tokens][block_rows + 1];
#pragma unroll
  for (int i = 0; i < block_tokens * (block_rows + 1); ++i) {
    const float sum = warp_sum(sums[i % block_tokens][i / block_tokens]);
    if (threadIdx.x % 32 == 0)
      reinterpret_cast<float*>(&of_warps[i % block_tokens][i / block_tokens])[threadIdx.x / 32] = sum;
  }
  __syncthreads();
  const int token = threadIdx.x / block_rows;
  const int row = first_row + threadIdx.x % block_rows;
  if (token < block_tokens && first_token + token < arguments.tokens && row < epilogue.out.columns) {
    const auto total = [&](int i) { return add_dot(0, of_warps[token][i], {1, 1, 1, 1}); };
    const View& bias = epilogue.biases[0];
    const float factor = norm_factor(input, total(block_rows)) * epilogue.scales.of(0, 0);
    store(epilogue.out.row(first_token + token), epilogue.out.type, row,
          fmaf(total(row - first_row), factor, bias.data != nullptr ? load(bias.data, bias.type, row) : 0));
  }
  if ((blockIdx.x | blockIdx.y) == 0) await_previous_kernel(clock);
}

}  // namespace

bool suits_float_rows(const Arithmetic& arithmetic, const NormedInput& input, const Banks& banks,
                      int64_t tokens) {
  constexpr int64_t most_results = 4096;
  const auto is_f32_runs = [](const View& view) { return view.type == Type::f32 && view.vectors; };
  return !arithmetic.batch_invariant && is_float(banks.first.type) && banks.rows() * tokens <= most_results &&
         is_f32_runs(input.x) && (input.norm_weight.columns == 0 || is_f32_runs(input.norm_weight));
}

void launch_float_rows(Launcher& launcher, const NormedInput& input, const Banks& banks, const Tensor& out) {
  const auto tokens = static_cast<int>(out.shape[0]);
  launcher.launch(float_rows_kernel,
                  {blocks_of(divide_up(banks.rows(), block_rows), divide_up(tokens, block_tokens)), threads},
                  {input, view_of(banks.first), epilogue_of(banks, out), tokens});
}

}  // namespace gatefuse::cuda
