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

__device__ __forceinline__ void store_halves(uint16_t* row, int step, const float4 (&values)[4],
                                             float factor) {
  uint32_t words[8];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float4 scaled = values[j] * factor;
    words[j] = pack_halves(scaled.x, scaled.z);
    words[j + 4] = pack_halves(scaled.y, scaled.w);
  }
  auto* operands = reinterpret_cast<uint4*>(row) + 2 * step;
  operands[0] = {words[0], words[1], words[2], words[3]};
  operands[1] = {words[4], words[5], words[6], words[7]};
}

// Two neighbouring threads share a scale.
__device__ __forceinline__ void store_bytes(uint16_t* row, int step, const float4 (&values)[4],
                                            float factor) {
  const uint32_t pair = 3U << (threadIdx.x & 30);
  float4 scaled[4];
  float peak = 0x1p-100F;
  float sum = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    scaled[j] = values[j] * factor;
    peak = raise_peak(peak, scaled[j]);
    sum += (scaled[j].x + scaled[j].y) + (scaled[j].z + scaled[j].w);
  }
  peak = fmaxf(peak, __shfl_xor_sync(pair, peak, 1));
  const float both = sum + __shfl_xor_sync(pair, sum, 1);
  const float inverse = __fdividef(127, peak);
  // This leaves the nearest integer in the lowest byte.
  const auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, 0x1.8p23F)); };
  const auto word = [&](float4 four) {
    return __byte_perm(__byte_perm(code(four.x), code(four.y), 0x40),
                       __byte_perm(code(four.z), code(four.w), 0x40), 0x5410);
  };
  ByteSpan& span = reinterpret_cast<ByteSpan*>(row)[step / 16];
  const int group = step % 16;
  reinterpret_cast<uint4*>(span.codes)[group] = {word(scaled[0]), word(scaled[1]), word(scaled[2]),
                                                 word(scaled[3])};
  if (group % 2 == 0)
    span.scales[group / 2] = peak * (1.0F / 127) + (both - both);  // NaN if any value is not finite
  span.sums[(group & 8) + group % 2 * 4 + group / 2 % 4] = static_cast<uint16_t>(pack_halves(sum, 0));
}

// A thread makes the 16 halves of one product, which are four values from each of four groups, or the bytes
// of one group. If the kernel routes, its last warp does only that.
template <bool routes, bool in_bytes>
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
    if (in_bytes) return step * formats::group_values + 4 * j;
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
  constexpr float headroom = in_bytes ? formats::group_values : 1;  // for a group's sum to fit a half

  // Backwards, since the last values are still in registers.
  for (step -= threads; step >= 0; step -= threads) {
    if (step + threads < steps)
      load_weighted(input, row, values, sums.y, [&](int j) { return index(step, j); });
    constexpr auto store = in_bytes ? store_bytes : store_halves;
    store(out.values + int64_t{blockIdx.x} * out.row_values, step, values, range.factor() / headroom);
  }
  if (threadIdx.x == 0) out.scales[blockIdx.x] = range.inverse() * headroom * factor;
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
  const bool in_bytes = arguments.out.order == Order::bytes;
  const auto plain = in_bytes ? prepare_kernel<false, true> : prepare_kernel<false, false>;
  const auto routing = in_bytes ? prepare_kernel<true, true> : prepare_kernel<true, false>;
  launcher.launch(routes ? routing : plain,
                  {blocks_of(int64_t{tokens} * arguments.choices), threads,
                   routes ? arguments.routing.scratch_bytes() : 0},
                  arguments);
}

}  // namespace gatefuse::cuda
