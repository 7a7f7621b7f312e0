// The fused form of residual_norm. A block takes one token, and holds its rows in registers through all
// norms.

#include "backends/cuda/rows/normed_residual.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int most_threads = 1024;
constexpr int quads = 2;  // of each row, that a thread holds
static_assert(4 * quads * most_threads >= ResidualNorm::Fusion::longest_row);

struct NormedResidualArguments {
  View x, y, y_weight, other, other_weight, sum_weight, x_scale;
  int tokens;
  int lead;  // how many tokens ahead a block prefetches
  float inverse_columns, eps, y_scale;
};

// A thread's quads of one row, which are zeros past its end and for a view that was left out.
template <bool aligned, Use use>
struct Share {
  QuadRow<aligned> row;
  Quad held[quads];

  __device__ __forceinline__ Share(const View& view, int index) : row(quad_row<aligned>(view, index)) {
#pragma unroll
    for (int i = 0; i < quads; ++i) held[i] = row.template fetch<use>(column(i));
  }
  __device__ __forceinline__ static int column(int i) { return 4 * (threadIdx.x + i * blockDim.x); }
  __device__ __forceinline__ float4 operator[](int i) const { return row.widen(held[i]); }
};

// Each call needs its own `of_warps`.
__device__ __forceinline__ float2 block_sums(float2 own, float2 (&of_warps)[32]) {
  own = {warp_sum(own.x), warp_sum(own.y)};
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  own = threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : float2{0, 0};
  return {warp_sum(own.x), warp_sum(own.y)};
}

template <Form form>
__global__ __launch_bounds__(most_threads, 1) void normed_residual_kernel(
    const __grid_constant__ NormedResidualArguments arguments, uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  using Values = Share<aligned, Use::once>;
  using Weights = Share<aligned, Use::often>;
  __shared__ float2 of_warps[2][32];
  const int token = blockIdx.x;
  if constexpr (form == Form::few) {
    // The matmul that follows can then load its weights while the one before still runs.
    release_next_kernel();
    prefetch_row(arguments.y_weight, 0);
    prefetch_row(arguments.other_weight, 0);
    prefetch_row(arguments.sum_weight, 0);
    prefetch_row(arguments.x_scale, 0);
    touch_arguments(arguments);
  }
  await_previous_kernel(clock);
  if (form == Form::many && arguments.lead < arguments.tokens - token) {
    prefetch_row(arguments.x, token + arguments.lead);
    prefetch_row(arguments.y, token + arguments.lead);
    prefetch_row(arguments.other, token + arguments.lead);
  }

  const Values y(arguments.y, token);
  const Values other(arguments.other, token);
  const Weights y_weight(arguments.y_weight, 0);
  const Weights other_weight(arguments.other_weight, 0);
  float4 branch[quads];
  float4 second[quads];
  float2 squares{0, 0};
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    squares = {add_dot(squares.x, y[i], y[i]), add_dot(squares.y, other[i], other[i])};
    branch[i] = times(y[i], y_weight[i]);
    second[i] = times(other[i], other_weight[i]);
  }
  // These arrive while the block sums.
  const Values x(arguments.x, token);
  const Weights sum_weight(arguments.sum_weight, 0);
  const View& scale = arguments.x_scale;
  const float x_scale = scale.data != nullptr ? load(scale.data, scale.type, 0) : 1;
  const auto inverse = [&](float sum) { return inverse_rms(sum, arguments.inverse_columns, arguments.eps); };
  squares = block_sums(squares, of_warps[0]);
  float factor = inverse(squares.x);

  if (arguments.other.data != nullptr) {
    float sum_squares = 0;
#pragma unroll
    for (int i = 0; i < quads; ++i) {
      const float4 sum = add_scaled(branch[i] * factor, second[i], inverse(squares.y));
      sum_squares = add_dot(sum_squares, sum, sum);
      branch[i] = times(sum, sum_weight[i]);
    }
    factor = inverse(block_sums({sum_squares, 0}, of_warps[1]).x);
  }
#pragma unroll
  for (int i = 0; i < quads; ++i)
    x.row.write(Values::column(i), add_scaled(x[i], branch[i], factor * arguments.y_scale) * x_scale);
}

}  // namespace

const char* queue_normed_residual(Launcher& launcher, const ResidualNorm& operation) {
  const ResidualNorm::Fusion& fusion = operation.fusion;
  const int64_t tokens = operation.x.shape[0];
  const int64_t columns = operation.x.columns();
  const NormedResidualArguments arguments{.x = view_of(operation.x),
                                          .y = view_of(operation.y),
                                          .y_weight = view_of(fusion.y_weight),
                                          .other = view_of(fusion.other),
                                          .other_weight = view_of(fusion.other_weight),
                                          .sum_weight = view_of(fusion.sum_weight),
                                          .x_scale = view_of(fusion.x_scale),
                                          .tokens = static_cast<int>(tokens),
                                          .lead = 2 * launcher.gpu().multiprocessors,
                                          .inverse_columns = 1.0F / static_cast<float>(columns),
                                          .eps = operation.eps,
                                          .y_scale = fusion.y_scale};
  const bool aligned = all_aligned({arguments.x, arguments.y, arguments.y_weight, arguments.other,
                                    arguments.other_weight, arguments.sum_weight});
  return with_form(launcher.gpu(), tokens * columns, aligned, [&](auto tag) {
    constexpr Form form = tag;
    launcher.launch(normed_residual_kernel<form>,
                    {.blocks = blocks_of(tokens),
                     .threads = static_cast<int>(round_up(divide_up(columns, 4 * quads), 32)),
                     .wants_cache = form == Form::many},
                    arguments);
  });
}

}  // namespace gatefuse::cuda
