// The kernels that finish slots, with four values a thread.

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/moe/normed_input.cuh"
#include "backends/cuda/moe/slots.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 128;

__device__ __forceinline__ float4 activate_four(const Activation& activation, float4 gate, float4 up) {
  with_activation(activation, [&](auto activate) {
    gate = {activate(gate.x, up.x), activate(gate.y, up.y), activate(gate.z, up.z), activate(gate.w, up.w)};
  });
  return gate;
}

// `batch` loads are in flight.
template <int batch>
__device__ __forceinline__ void combine_four(const CombineArguments& arguments, int token, int index) {
  const Combination& combination = arguments.combination;
  const int top_k = arguments.slots.top_k;
  float4 residual{};
  if (combination.residual.data != nullptr)
    residual = load_four(combination.residual, combination.residual.row(token), index);
  float4 sum{};
  for (int first = 0; first < top_k; first += batch) {
    // Each lane looks up one slot for the warp.
    const int own = min(first + static_cast<int>(threadIdx.x % 32), top_k - 1);
    float4 values[batch];
    load_fours(arguments.values, values, [&](int i) {
      return Place{arguments.values.row(token, first + i),
                   first + i < top_k ? index : arguments.values.columns};
    });
    const float own_weight = weight_of(combination, arguments.slots, token, own);
    const uint32_t filled = __ballot_sync(all_lanes, expert_of(arguments.slots, token, own) >= 0);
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

template <int batch, bool rehearses>
__global__ __launch_bounds__(threads) void combine_kernel(const __grid_constant__ CombineArguments arguments,
                                                          uint64_t* clock) {
  const int token = blockIdx.x;
  const int index = 4 * (blockIdx.y * threads + threadIdx.x);
  touch_arguments(arguments);
#pragma unroll 1
  for (int pass = rehearses ? 0 : 1; pass < 2; ++pass) {
    const bool is_live = !rehearses || unforeseen(pass) == 1;
    if (is_live) await_previous_kernel(clock);
    combine_four<batch>(arguments, token, is_live ? index : arguments.out.columns);
  }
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
      value = activate_four(arguments.activation, gate, up);
    }
    store_four(arguments.out, arguments.out.row(token, choice), index, value);
  }
}

__global__ __launch_bounds__(threads) void sum_parts_kernel(
    const __grid_constant__ SumPartsArguments arguments, uint64_t* clock) {
  const Epilogue& epilogue = arguments.epilogue;
  const NormedInput& input = arguments.input;
  const int token = blockIdx.x / arguments.slots.top_k;
  const int choice = blockIdx.x % arguments.slots.top_k;
  const int index = 4 * (blockIdx.y * threads + threadIdx.x);
  const int sides = epilogue.gated ? 2 : 1;
  touch_arguments(arguments);
  await_previous_kernel(clock);
  const int expert = expert_of(arguments.slots, token, choice);
  float4 sums[2] = {};
  if (index < epilogue.out.columns) {
    const auto* first = reinterpret_cast<const float4*>(arguments.sums.row(token, choice)) + index / 4;
    const int quads = divide_up(epilogue.out.columns, 4);
#pragma unroll 8
    for (int part = 0; part < arguments.parts; ++part) {
      sums[0] = add_scaled(sums[0], first[int64_t{part} * sides * quads], 1.0F);
      if (epilogue.gated) sums[1] = add_scaled(sums[1], first[(int64_t{part} * 2 + 1) * quads], 1.0F);
    }
  }
  float factor = 1;
  if (input.norm_weight.data != nullptr) {
    float squares = 0;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < input.x.columns; first += 32 * threads) {
      float4 values[8];
      load_fours(input.x, values, [&](int i) {
        return Place{input.x.row(token, choice), first + 4 * threads * i};
      });
#pragma unroll
      for (const float4 value : values) squares = add_dot(squares, value, value);
    }
    factor = norm_factor(input, block_sums_and_peak({0, squares, 0}).y);
  }
  if (expert < 0) return;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const View& bias = epilogue.biases[side];
    sums[side] = add_scaled(bias.data != nullptr ? load_four(bias, bias.row(expert), index) : float4{},
                            sums[side], factor * epilogue.scales.of(side, expert));
  }
  if (epilogue.gated) sums[0] = activate_four(epilogue.activation, sums[0], sums[1]);
  const View& residual = arguments.residual;
  store_four(epilogue.out, epilogue.out.row(token, choice), index,
             add_scaled(residual.data != nullptr ? load_four(residual, residual.row(token), index) : float4{},
                        sums[0], arguments.scale));
}

}  // namespace

void launch_sum_parts(Launcher& launcher, const SumPartsArguments& arguments) {
  launcher.launch(sum_parts_kernel,
                  {blocks_of(int64_t{arguments.slots.tokens} * arguments.slots.top_k,
                             divide_up(arguments.epilogue.out.columns, 4 * threads)),
                   threads},
                  arguments);
}

void launch_combine(Launcher& launcher, const CombineArguments& arguments) {
  launcher.launch(!arguments.rehearses         ? combine_kernel<8, false>
                  : arguments.slots.top_k <= 8 ? combine_kernel<8, true>
                                               : combine_kernel<11, true>,
                  {blocks_of(arguments.slots.tokens, divide_up(arguments.out.columns, 4 * threads)), threads},
                  arguments);
}

void launch_finish_slots(Launcher& launcher, const FinishSlotsArguments& arguments) {
  launcher.launch(finish_slots_kernel,
                  {blocks_of(int64_t{arguments.slots.tokens} * arguments.slots.top_k), threads}, arguments);
}

}  // namespace gatefuse::cuda
