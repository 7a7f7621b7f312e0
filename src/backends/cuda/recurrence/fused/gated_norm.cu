// The norm and the gate of the rule's results, in place. Eight lanes take one head of one token.

#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/recurrence/fused/chunks.h"
#include "backends/cuda/recurrence/fused/token.cuh"

namespace gatefuse::cuda::delta {

namespace {

constexpr int threads = 128;
constexpr int head_lanes = 8;

template <int size>
__global__ __launch_bounds__(threads) void gated_norm_kernel(const __grid_constant__ Arguments arguments,
                                                             uint64_t* clock) {
  constexpr int quads = size / 4 / head_lanes;
  const int head = blockIdx.y * (threads / head_lanes) + threadIdx.x / head_lanes;
  // A lane without a head looks past the end of the row.
  const auto column = [&](int i) {
    return head < arguments.heads ? static_cast<int>(4 * (i * head_lanes + threadIdx.x % head_lanes)) : size;
  };
  const auto fetch = [&](const View& view, float4(&values)[quads], const char* row) {
    load_fours(view, values, [&](int i) { return Place{row, column(i)}; });
  };
  char* out = arguments.out.row(blockIdx.x, head);
  float4 values[quads];
  float4 gates[quads];
  float4 weights[quads];
  await_previous_kernel(clock);
  fetch(arguments.out, values, out);
  fetch(arguments.gate, gates, arguments.gate.row(blockIdx.x, head));
  fetch(arguments.norm_weight, weights, arguments.norm_weight.data);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < quads; ++i) squares = add_dot(squares, values[i], values[i]);
#pragma unroll
  for (int distance = 1; distance < head_lanes; distance *= 2)
    squares += __shfl_xor_sync(all_lanes, squares, distance);
  const float factor = rsqrtf(squares / arguments.v.columns + arguments.eps);
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    const float4 gate{output_gate(arguments, gates[i].x), output_gate(arguments, gates[i].y),
                      output_gate(arguments, gates[i].z), output_gate(arguments, gates[i].w)};
    store_four(arguments.out, out, column(i), values[i] * factor * weights[i] * gate);
  }
}

}  // namespace

void launch_gated_norm(Launcher& launcher, const Arguments& arguments) {
  launcher.launch(
      arguments.is_usual() ? gated_norm_kernel<usual_size> : gated_norm_kernel<largest_delta_head>,
      {.blocks = blocks_of(arguments.stretches.tokens, divide_up(arguments.heads, threads / head_lanes)),
       .threads = threads,
       .wants_cache = true},
      arguments);
}

}  // namespace gatefuse::cuda::delta
