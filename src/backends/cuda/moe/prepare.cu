// The kernels in which a block handles one token: routing, and making the tile kernel's activations.

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/moe/normed_input.cuh"
#include "backends/cuda/moe/select_experts.cuh"

namespace gatefuse::cuda {

namespace {

// By one warp.
template <class Scale>
__device__ __forceinline__ void route_token(const RoutingArguments& routing, int token, float* scratch,
                                            Scale scale) {
  __shared__ Choices choices;
  stage_logits(routing, token, scratch);
  select_experts(routing, scale, scratch, choices);
  write_choices(routing.ids, routing.weights, token, choices);
}

__global__ void route_kernel(const __grid_constant__ RoutingArguments routing, uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  touch_arguments(routing);
  await_previous_kernel(clock);
  route_token(routing, blockIdx.x, dynamic_memory, [] { return 1.0F; });
}

// A thread makes the 16 operands of one product: four values from each of four groups. If the kernel routes,
// its last warp does only that.
template <bool routes>
__global__ __launch_bounds__(288) void prepare_kernel(const __grid_constant__ PrepareArguments arguments,
                                                      uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  const NormedInput& input = arguments.input;
  const Activations& out = arguments.out;
  const int token = blockIdx.x / arguments.choices;
  const char* row = input.x.row(token, blockIdx.x % arguments.choices);
  const int threads = blockDim.x - (routes ? 32 : 0);
  const int steps = out.row_values / 16;
  const auto index = [&](int step, int j) {
    return step / 16 * span_values + group_of(out.order, step / 4 % 4, j) * formats::group_values +
           step % 4 * 4;
  };
  if (arguments.releases_early) release_next_kernel();
  touch_arguments(arguments);
  await_previous_kernel(clock);

  __shared__ float logit_scale;
  if (routes && threadIdx.x >= threads) {
    route_token(arguments.routing, token, dynamic_memory, [&, is_known = false]() mutable {
      if (!is_known) synchronize_some(1, blockDim.x);
      is_known = true;
      return logit_scale;
    });
    return;
  }
  float3 sums{};  // the shared expert's logit, the squares, the peak
  float4 values[4];
  int step = threadIdx.x;
  for (; step < steps; step += threads) {
    load_weighted(input, row, values, sums.y, [&](int j) { return index(step, j); });
#pragma unroll
    for (const float4 value : values) sums.z = raise_peak(sums.z, value);
    if (routes && arguments.shared_router.data != nullptr) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums.x = add_dot(sums.x, values[j],
                         load_four(arguments.shared_router, arguments.shared_router.data, index(step, j)));
    }
  }
  sums = block_sums_and_peak(sums, threads);
  const float factor = norm_factor(input, sums.y);
  const Range range = Range::of(sums.z);

  // Backwards, since the last values are still in registers.
  for (step -= threads; step >= 0; step -= threads) {
    if (step + threads < steps)
      load_weighted(input, row, values, sums.y, [&](int j) { return index(step, j); });
    uint32_t words[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 scaled = values[j] * range.factor();
      words[j] = pack_halves(scaled.x, scaled.z);
      words[j + 4] = pack_halves(scaled.y, scaled.w);
    }
    auto* operands = reinterpret_cast<uint4*>(out.values + int64_t{blockIdx.x} * out.row_values) + 2 * step;
    operands[0] = {words[0], words[1], words[2], words[3]};
    operands[1] = {words[4], words[5], words[6], words[7]};
  }
  if (threadIdx.x == 0) out.scales[blockIdx.x] = range.inverse() * factor;
  if constexpr (routes) {
    if (threadIdx.x == 0) logit_scale = factor;
    __syncwarp();
    synchronize_some(1, blockDim.x);
    if (threadIdx.x == 0 && arguments.shared_router.data != nullptr)
      *reinterpret_cast<float*>(arguments.shared_logit.row(token)) = sums.x * factor;
  }
}

}  // namespace

void launch_route(Launcher& launcher, const RoutingArguments& routing, int tokens) {
  launcher.launch(route_kernel, {blocks_of(tokens), 32, routing.scratch_bytes()}, routing);
}

void launch_prepare(Launcher& launcher, const PrepareArguments& arguments, int tokens) {
  const bool routes = arguments.routing.top_k != 0;
  const int threads = std::min(round_up(arguments.out.row_values / 16, 32), 256) + (routes ? 32 : 0);
  launcher.launch(routes ? prepare_kernel<true> : prepare_kernel<false>,
                  {blocks_of(int64_t{tokens} * arguments.choices), threads,
                   routes ? arguments.routing.scratch_bytes() : 0},
                  arguments);
}

}  // namespace gatefuse::cuda
