// The kernels that finish slots, with four values a thread.

#include "backends/cuda/moe/slots.cuh"
#include "backends/cuda/moe/stages.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 128;

__global__ __launch_bounds__(threads) void combine_kernel(const __grid_constant__ CombineArguments arguments,
                                                          uint64_t* clock) {
  constexpr int batch = 8;
  const Combination& combination = arguments.combination;
  const int top_k = arguments.slots.top_k;
  const int token = blockIdx.x;
  const int index = 4 * (blockIdx.y * threads + threadIdx.x);
  touch_arguments(arguments);
  await_previous_kernel(clock);
  float4 residual{};
  if (combination.residual.data != nullptr)
    residual = load_four(combination.residual, combination.residual.row(token), index);
  float4 sum{};
  for (int first = 0; first < top_k; first += batch) {
    // Each lane looks up one slot for the warp.
    const int own = min(first + static_cast<int>(threadIdx.x % batch), top_k - 1);
    const View& weights = combination.weights;
    const float own_weight = weights.data != nullptr ? load(weights.row(token), weights.type, own) : 1.0F;
    const int own_expert = expert_of(arguments.slots, token, own);
    float4 values[batch];
    load_fours(arguments.values, values, [&](int i) {
      return Place{arguments.values.row(token, first + i),
                   first + i < top_k ? index : arguments.values.columns};
    });
    const uint32_t filled = __ballot_sync(all_lanes, own_expert >= 0);
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float weight = __shfl_sync(all_lanes, own_weight, i);
      if (first + i < top_k && (filled >> i & 1) != 0) sum = add_scaled(sum, values[i], weight);
    }
  }
  if (combination.shared.data != nullptr) {
    sum = add_scaled(sum, load_four(combination.shared, combination.shared.row(token), index),
                     shared_weight(combination, token));
  }
  store_four(arguments.out, arguments.out.row(token), index, add_scaled(residual, sum, combination.scale));
}

__global__ __launch_bounds__(threads) void finish_slots_kernel(
    const __grid_constant__ FinishSlotsArguments arguments, uint64_t* clock) {
  const int token = blockIdx.x / arguments.slots.top_k;
  const int choice = blockIdx.x % arguments.slots.top_k;
  await_previous_kernel(clock);
  const bool is_empty = expert_of(arguments.slots, token, choice) < 0;
  if (!is_empty && arguments.gate.data == nullptr) return;
  for (int index = 4 * threadIdx.x; index < arguments.out.columns; index += 4 * threads) {
    float4 value{};
    if (!is_empty) {
      const float4 gate = load_four(arguments.gate, arguments.gate.row(token, choice), index);
      const float4 up = load_four(arguments.up, arguments.up.row(token, choice), index);
      with_activation(arguments.activation, [&](auto activate) {
        value = {activate(gate.x, up.x), activate(gate.y, up.y), activate(gate.z, up.z),
                 activate(gate.w, up.w)};
      });
    }
    store_four(arguments.out, arguments.out.row(token, choice), index, value);
  }
}

}  // namespace

void launch_combine(Launcher& launcher, const CombineArguments& arguments) {
  launcher.launch(combine_kernel,
                  {blocks_of(arguments.slots.tokens, divide_up(arguments.out.columns, 4 * threads)), threads},
                  arguments);
}

void launch_finish_slots(Launcher& launcher, const FinishSlotsArguments& arguments) {
  launcher.launch(finish_slots_kernel,
                  {blocks_of(int64_t{arguments.slots.tokens} * arguments.slots.top_k), threads}, arguments);
}

}  // namespace gatefuse::cuda
