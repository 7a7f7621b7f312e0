// A block takes one stream of one token. A thread keeps its first quad in registers, which is all that it has
// of a usual row, and reads any others again.

#include <algorithm>

#include "backends/cuda/access.cuh"
#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int most_threads = 1024;

struct StreamArguments {
  View x, weight, y, gate, query, key, out;
  int streams;
  bool overwrite;
  float y_scale, eps, out_scale;
};

__device__ __forceinline__ float affinity_logit(const StreamArguments& arguments, int token, int stream) {
  float sum = 0;
  for (int column = 4 * threadIdx.x; column < arguments.x.columns; column += 4 * blockDim.x) {
    sum = add_dot(sum, load_four(arguments.query, arguments.query.row(token, stream), column),
                  load_four(arguments.key, arguments.key.row(token, stream), column));
  }
  sum = block_sums_and_peak({sum, 0, 0}).x;
  __syncthreads();
  const float magnitude = fabsf(sum) * rsqrtf(static_cast<float>(arguments.x.columns));
  // Unlike fmaxf, a comparison lets NaN through.
  constexpr float least = StreamNorm::least_affinity;
  return sum == 0 ? 0 : copysignf(sqrtf(magnitude < least ? least : magnitude), sum);
}

__global__ __launch_bounds__(most_threads) void stream_norm_kernel(
    const __grid_constant__ StreamArguments arguments, uint64_t* clock) {
  const int token = blockIdx.x / arguments.streams;
  const int stream = blockIdx.x % arguments.streams;
  const int first = 4 * threadIdx.x;
  const int step = 4 * blockDim.x;
  const int columns = arguments.x.columns;
  char* const x = arguments.x.row(token, stream);
  const char* const weights = arguments.weight.row(stream);
  if (first < columns && arguments.weight.type == Type::f32) prefetch_to_l2(weights + 4 * first);
  await_previous_kernel(clock);

  const bool is_gated = arguments.gate.data != nullptr || arguments.query.data != nullptr;
  float logit = 0;
  if (arguments.gate.data != nullptr) logit = load(arguments.gate.row(token), arguments.gate.type, stream);
  if (arguments.query.data != nullptr) logit = affinity_logit(arguments, token, stream);
  const float4 first_weight = load_four(arguments.weight, weights, first);
  const auto update = [&](int column) {
    float4 value = arguments.overwrite ? float4{} : load_four(arguments.x, x, column);
    if (arguments.y.data == nullptr) return value;
    value = add_scaled(value, load_four(arguments.y, arguments.y.row(token), column),
                       arguments.y_scale * (is_gated ? logistic(logit) : 1));
    store_four(arguments.x, x, column, value);
    return value;
  };
  const float4 kept = update(first);
  float squares = add_dot(0, kept, kept);
  for (int column = first + step; column < columns; column += step) {
    const float4 value = update(column);
    squares = add_dot(squares, value, value);
  }
  const float factor =
      rsqrtf(block_sums_and_peak({squares, 0, 0}).x / columns + arguments.eps) * arguments.out_scale;
  char* const out = arguments.out.row(token, stream);
  store_four(arguments.out, out, first, kept * factor * first_weight);
  for (int column = first + step; column < columns; column += step) {
    store_four(arguments.out, out, column,
               load_four(arguments.x, x, column) * factor * load_four(arguments.weight, weights, column));
  }
}

}  // namespace

const char* queue(Launcher& launcher, const StreamNorm& operation) {
  const int64_t columns = operation.x.columns();
  if (columns > 1 << 30)
    fail(Status::unsupported, "stream_norm: x: expected rows of 2^30 values at most on CUDA, got ", columns);
  const StreamArguments arguments{.x = view_of(operation.x),
                                  .weight = view_of(operation.weight),
                                  .y = view_of(operation.y),
                                  .gate = view_of(operation.gate),
                                  .query = view_of(operation.query),
                                  .key = view_of(operation.key),
                                  .out = view_of(operation.out),
                                  .streams = static_cast<int>(operation.x.shape[1]),
                                  .overwrite = operation.overwrite,
                                  .y_scale = operation.y_scale,
                                  .eps = operation.eps,
                                  .out_scale = operation.out_scale};
  const auto threads = static_cast<int>(std::min<int64_t>(round_up(divide_up(columns, 4), 32), most_threads));
  launcher.launch(stream_norm_kernel, {blocks_of(operation.x.rows()), threads}, arguments);
  return "stream rows";
}

}  // namespace gatefuse::cuda
