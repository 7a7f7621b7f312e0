// The top-k for the stream kernel, which needs no rounded activations.

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/moe/early_loads.cuh"
#include "backends/cuda/moe/few_tokens.h"
#include "backends/cuda/moe/normed_input.cuh"
#include "backends/cuda/moe/select_among_few.cuh"

namespace gatefuse::cuda {

namespace {

// The last warp ranks what the others load. So small a block leaves room for one of the stream kernel.
constexpr int loaders = 96;
constexpr int threads = loaders + 32;

// Returns the norm's factor. The input is older than the router, so this need not wait.
__device__ __forceinline__ float take_in_token(const FewRoutingArguments& arguments, int token,
                                               float& shared_logit) {
  constexpr int batch = 3;
  const NormedInput& input = arguments.input;
  const View& router = arguments.shared_router;
  prefetch_row(router, router.data, 0, INT_MAX, threadIdx.x, loaders);
  float3 sums{};
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < input.x.columns; first += 4 * batch * loaders) {
    const auto index = [&](int i) { return first + 4 * i * loaders; };
    float4 values[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) values[i] = load_four_early(input.x, input.x.row(token), index(i));
    if (router.data != nullptr) {
      float4 weights[batch];
      load_fours(router, weights, [&](int i) { return Place{router.data, index(i)}; });
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (input.norm_weight.data != nullptr)
          weights[i] = weights[i] * load_four(input.norm_weight, input.norm_weight.data, index(i));
        sums.x = add_dot(sums.x, values[i], weights[i]);
      }
    }
#pragma unroll
    for (const float4 value : values) sums.y = add_dot(sums.y, value, value);
  }
  sums = block_sums_and_peak(sums, loaders);
  const float factor = norm_factor(input, sums.y);
  shared_logit = sums.x * factor;
  return factor;
}

__device__ __forceinline__ float4 sum_of_parts(const char* first, int64_t stride, int parts) {
  constexpr int batch = 12;
  float4 sum{};
#pragma unroll 1
  do {
    float4 values[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i, first += stride)
      values[i] = i < parts ? *reinterpret_cast<const float4*>(first) : float4{};
#pragma unroll
    for (const float4 value : values) sum = add_scaled(sum, value, 1.0F);
  } while ((parts -= batch) > 0);
  return sum;
}

__global__ __launch_bounds__(threads,
                             5) void few_routing_kernel(const __grid_constant__ FewRoutingArguments arguments,
                                                        uint64_t* clock) {
  __shared__ __align__(16) float logits[2][few_experts];  // made up, and real
  __shared__ float scores[few_experts];
  __shared__ Choices choices;
  const RoutingArguments& routing = arguments.routing;
  const int token = blockIdx.x;
  touch_arguments(arguments);
  if (threadIdx.x < loaders) {
    float shared_logit;
    const float factor = take_in_token(arguments, token, shared_logit);
    const char* first = unforeseen(routing.logits.row(token) + sizeof(float4) * threadIdx.x);
    const int parts = unforeseen(4 * threadIdx.x < routing.logits.columns ? routing.parts : 0);
    await_previous_kernel(clock);
    if (parts != 0)
      reinterpret_cast<float4*>(logits[1])[threadIdx.x] =
          sum_of_parts(first, routing.logits.strides[1], parts) * factor;
    __syncwarp();
    arrive_with_some(1, threads);
    if (threadIdx.x == 0 && arguments.shared_router.data != nullptr)
      *reinterpret_cast<float*>(arguments.shared_logit.row(token)) = shared_logit;
    return;
  }
  // It rehearses on made-up logits; see `unforeseen`.
  for (int expert = threadIdx.x % 32; expert < few_experts; expert += 32) logits[0][expert] = expert / 16.0F;
  __syncwarp();
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const bool is_live = unforeseen(pass) == 1;
    if (is_live) {
      await_previous_kernel(nullptr);
      synchronize_some(1, threads);
    }
    select_among_few(
        routing, true, scores, choices, [&](int expert) { return logits[is_live ? 1 : 0][expert]; },
        [] { return 1.0F; });
    if (is_live) write_choices(routing.ids, routing.weights, token, choices);
  }
}

}  // namespace

void launch_few_routing(Launcher& launcher, const FewRoutingArguments& arguments, int tokens) {
  launcher.launch(few_routing_kernel, {blocks_of(tokens), threads}, arguments);
}

}  // namespace gatefuse::cuda
