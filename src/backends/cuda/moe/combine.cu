// The kernels that finish slots, with four values a thread.

#include <algorithm>

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/moe/early_loads.cuh"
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
  if (rehearses) release_next_kernel();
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

// A thread's share of the squares of a row of aligned runs.
template <class Run, class Widen>
__device__ __forceinline__ float early_squares(const char* row, int columns, Widen widen) {
  constexpr int batch = 10;
  float squares = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < columns / 4; first += batch * threads) {
    Run runs[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i)
      runs[i] = first + i * threads < columns / 4
                    ? __ldcg(reinterpret_cast<const Run*>(row) + first + i * threads)
                    : Run{};
#pragma unroll
    for (const Run run : runs) squares = add_dot(squares, widen(run), widen(run));
  }
  return squares;
}

// By the whole block.
__device__ __forceinline__ float early_norm_factor(const NormedInput& input, const char* row) {
  if (input.norm_weight.data == nullptr) return 1;
  const View& x = input.x;
  float squares = 0;
  if (!x.vectors) {
#pragma unroll 4
    for (int index = threadIdx.x; index < x.columns; index += threads) {
      const float value = load_early(row, x.type, index);
      squares = fmaf(value, value, squares);
    }
  } else if (x.type == Type::f32) {
    squares = early_squares<float4>(row, x.columns, [](float4 run) { return run; });
  } else {
    squares = early_squares<uint2>(row, x.columns, [&](uint2 run) {
      const float2 low = x.type == Type::f16 ? unpack_halves(run.x) : unpack_bfloats(run.x);
      const float2 high = x.type == Type::f16 ? unpack_halves(run.y) : unpack_bfloats(run.y);
      return float4{low.x, low.y, high.x, high.y};
    });
  }
  return norm_factor(input, block_sums_and_peak({0, squares, 0}).y);
}

template <int count>
struct SumPartsGroup {
  SumPartsArguments matmuls[count];  // one for each layer of the grid
};

// The kernel before writes only the sums. So this one reads all else, and lets the next start, before it
// waits.
template <int count>
__global__ __launch_bounds__(threads,
                             8) void sum_parts_kernel(const __grid_constant__ SumPartsGroup<count> group,
                                                      uint64_t* clock) {
  const SumPartsArguments& arguments = group.matmuls[count == 1 ? 0 : blockIdx.z];
  const Epilogue& epilogue = arguments.epilogue;
  const int token = blockIdx.x / arguments.slots.top_k;
  const int choice = blockIdx.x % arguments.slots.top_k;
  const int index = 4 * (blockIdx.y * threads + threadIdx.x);
  const int sides = epilogue.gated ? 2 : 1;
  if (4 * blockIdx.y * threads >= epilogue.out.columns) return;
  release_next_kernel();
  touch_arguments(arguments);
  const int expert = expert_of(arguments.slots, token, choice);
  const float4 residual = load_four_early(arguments.residual, arguments.residual.row(token), index);
  const float factor = early_norm_factor(arguments.input, arguments.input.x.row(token, choice));
  float4 biases[2];
#pragma unroll
  for (int side = 0; side < 2; ++side)
    biases[side] = load_four_early(epilogue.biases[side], epilogue.biases[side].row(max(expert, 0)), index);
  const auto* first = reinterpret_cast<const float4*>(arguments.sums.row(token, choice)) + index / 4;
  const int quads = divide_up(epilogue.out.columns, 4);
  char* out = epilogue.out.row(token, choice);
  await_previous_kernel(clock);
  if (expert < 0 || index >= epilogue.out.columns) return;

  // With a gate, its sums and those of up take turns.
  constexpr int batch = 6;
  const int pieces = arguments.parts * sides;
  float4 sums[2] = {};
#pragma unroll 1
  for (int done = 0; done < pieces; done += batch) {
    float4 values[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i)
      values[i] = done + i < pieces ? first[int64_t{done + i} * quads] : float4{};
#pragma unroll
    for (int i = 0; i < batch; ++i) sums[i % 2] = add_scaled(sums[i % 2], values[i], 1.0F);
  }
  if (!epilogue.gated) sums[0] = add_scaled(sums[0], sums[1], 1.0F);
#pragma unroll
  for (int side = 0; side < 2; ++side)
    sums[side] = add_scaled(biases[side], sums[side], factor * epilogue.scales.of(side, expert));
  if (epilogue.gated) sums[0] = activate_four(epilogue.activation, sums[0], sums[1]);
  store_four(epilogue.out, out, index, add_scaled(residual, sums[0], arguments.scale));
}

template <int count>
void launch_sum_group(Launcher& launcher, std::span<const SumPartsArguments> matmuls) {
  SumPartsGroup<count> group{};
  std::ranges::copy(matmuls, group.matmuls);
  int columns = 0;
  for (const SumPartsArguments& matmul : matmuls) columns = std::max(columns, matmul.epilogue.out.columns);
  const Slots& slots = matmuls.front().slots;
  dim3 blocks = blocks_of(int64_t{slots.tokens} * slots.top_k, divide_up(columns, 4 * threads));
  blocks.z = static_cast<unsigned>(matmuls.size());
  launcher.launch(sum_parts_kernel<count>, {blocks, threads}, group);
}

}  // namespace

void launch_sum_parts(Launcher& launcher, std::span<const SumPartsArguments> matmuls) {
  (matmuls.size() == 1 ? launch_sum_group<1> : launch_sum_group<4>)(launcher, matmuls);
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
