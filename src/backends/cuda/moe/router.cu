// The router's logits, to nearly f32's accuracy.

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/moe/normed_input.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int token_router_threads = 256;

// A block computes one logit, and the norm along with it.
__global__ __launch_bounds__(token_router_threads) void token_router_kernel(
    const __grid_constant__ TokenRouterArguments arguments, uint64_t* clock) {
  const NormedInput& input = arguments.input;
  const int token = blockIdx.y;
  const bool is_shared = blockIdx.x == arguments.logits.columns;
  const View& router = is_shared ? arguments.shared_router : arguments.router;
  const char* router_row = router.row(is_shared ? 0 : blockIdx.x);
  // The next kernel reads nothing before it waits, and may use the time to rehearse.
  if (arguments.rehearses) release_next_kernel();
  prefetch_row(router, router_row, 0, INT_MAX, threadIdx.x, token_router_threads);
  if (blockIdx.x == 0) {
    for (const View* row : {&input.norm_weight, &arguments.bias})
      prefetch_row(*row, row->data, 0, INT_MAX, threadIdx.x, token_router_threads);
  }
  touch_arguments(arguments);

  constexpr int step = 4 * token_router_threads;
  const char* x = input.x.row(token);
  const View& normed = arguments.normed;
  const bool holds_row = input.x.columns <= 2 * step;
  float* logit =
      reinterpret_cast<float*>((is_shared ? arguments.shared_logit : arguments.logits).row(token)) +
      (is_shared ? 0 : blockIdx.x);
  float3 sums;
  float factor;
#pragma unroll 1
  for (int pass = arguments.rehearses ? 0 : 1; pass < 2; ++pass) {
    const bool is_live = unforeseen(pass) == 1;
    if (is_live) await_previous_kernel(clock);
    const View& bias = arguments.bias;
    const float offset =
        is_live && bias.data != nullptr && !is_shared ? load(bias.data, bias.type, blockIdx.x) : 0;
    sums = {};
    float4 values[2];
    int first = is_live ? 4 * threadIdx.x : input.x.columns;
    do {
      float4 weights[2];
      load_fours(router, weights, [&](int i) { return Place{router_row, first + i * step}; });
      load_weighted(input, x, values, sums.y, [&](int i) { return first + i * step; });
      sums.x = add_dot(add_dot(sums.x, values[0], weights[0]), values[1], weights[1]);
    } while ((first += 2 * step) < input.x.columns);
    sums = block_sums_and_peak(sums);
    factor = norm_factor(input, sums.y);
    if (is_live && threadIdx.x == 0) *logit = fmaf(sums.x, factor, offset);
    if (holds_row && blockIdx.x == 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (const int index = 4 * threadIdx.x + i * step; is_live && index < normed.columns)
          store_four(normed, normed.row(token), index, values[i] * factor);
      }
    }
    if (!is_live) __syncthreads();
  }
  if (normed.data == nullptr || holds_row) return;
  // The first blocks share the writing.
  for (int first = 4 * threadIdx.x + blockIdx.x * step; first < input.x.columns; first += gridDim.x * step) {
    float4 weighted[1];
    load_weighted(input, x, weighted, sums.y, [&](int) { return first; });
    store_four(normed, normed.row(token), first, weighted[0] * factor);
  }
}

// What tf32 drops of a float.
__device__ __forceinline__ float low_part(float value) {
  return value - __uint_as_float(__float_as_uint(value) & 0xFFFFE000U);
}

// A warp computes one part of the logits of 16 * high experts for 8 * wide tokens, as three tf32 products:
// low by high, high by low, and high by high. The order of each sum is the same at every size.
// With `shares`, the four warps take a quarter of the part each, which is quicker and has another order.
template <int high, int wide, int batch, bool shares>
__global__ __launch_bounds__(128) void tile_router_kernel(
    const __grid_constant__ TileRouterArguments arguments, uint64_t* clock) {
  const NormedInput& input = arguments.input;
  const int experts = arguments.parts.columns;
  const int g = threadIdx.x % 32 / 4;
  const int j = threadIdx.x % 4;
  const int warp = threadIdx.x / 32;
  const int groups = shares ? 1 : blockDim.x / 32;
  constexpr int values = router_part_values / (shares ? 4 : 1);
  const int expert_blocks = divide_up(experts, 16 * high * groups);
  const int first_expert = (blockIdx.x % expert_blocks * groups + (shares ? 0 : warp)) * 16 * high;
  const int first_token = blockIdx.x / expert_blocks * 8 * wide;
  const int start = blockIdx.y * router_part_values + (shares ? warp * values : 0);
  const auto router_row = [&](int octet) {
    return arguments.router.row(min(first_expert + 8 * octet + g, experts - 1));
  };
  const auto token_row = [&](int octet) {
    return input.x.row(min(first_token + 8 * octet + g, arguments.tokens - 1));
  };
  if (first_token == 0) {
#pragma unroll
    for (int octet = 0; octet < 2 * high; ++octet)
      prefetch_row(arguments.router, router_row(octet), start, start + values, j, 4);
    prefetch_row(input.norm_weight, input.norm_weight.data, start, start + values, threadIdx.x % 32, 32);
  }
  touch_arguments(arguments);
  await_previous_kernel(clock);
  if (first_expert >= experts) return;

  alignas(16) float sums[high][wide][4] = {};
#pragma unroll 1
  for (int offset = 0; offset < values; offset += 16 * batch) {
    const int first = start + offset + 4 * j;
    float4 rows[2 * high * batch];
    float4 tokens[wide * batch];
    float4 norm[batch];
    load_fours(arguments.router, rows, [&](int i) {
      return Place{router_row(i / batch), first + i % batch * 16};
    });
    load_fours(input.x, tokens, [&](int i) { return Place{token_row(i / batch), first + i % batch * 16}; });
    if (input.norm_weight.data != nullptr) {
      load_fours(input.norm_weight, norm, [&](int i) {
        return Place{input.norm_weight.data, first + i * 16};
      });
#pragma unroll
      for (int i = 0; i < wide * batch; ++i) tokens[i] = tokens[i] * norm[i % batch];
    }
#pragma unroll
    for (int step = 0; step < 2 * batch; ++step) {
      const auto two_of = [&](const float4* values, int octet) {
        const float4 four = values[octet * batch + step / 2];
        return step % 2 == 0 ? float2{four.x, four.y} : float2{four.z, four.w};
      };
#pragma unroll
      for (int i = 0; i < high * wide; ++i) {
        const float2 upper = two_of(rows, i / wide * 2);
        const float2 lower = two_of(rows, i / wide * 2 + 1);
        const float4 left{upper.x, lower.x, upper.y, lower.y};
        const float2 right = two_of(tokens, i % wide);
        float* sum = sums[i / wide][i % wide];
        multiply_tf32(sum, {low_part(left.x), low_part(left.y), low_part(left.z), low_part(left.w)}, right);
        multiply_tf32(sum, left, {low_part(right.x), low_part(right.y)});
        multiply_tf32(sum, left, right);
      }
    }
  }
  if constexpr (shares) {
    __shared__ float4 of_warps[4][high * wide][32];
    auto* own = reinterpret_cast<float4*>(sums);
#pragma unroll
    for (int i = 0; i < high * wide; ++i) of_warps[warp][i][threadIdx.x % 32] = own[i];
    __syncthreads();
    if (warp != 0) return;
#pragma unroll
    for (int i = high * wide; i < 4 * high * wide; ++i)
      own[i % (high * wide)] = add_scaled(own[i % (high * wide)],
                                          of_warps[i / (high * wide)][i % (high * wide)][threadIdx.x], 1.0F);
  }
#pragma unroll
  for (int i = 0; i < high * wide * 4; ++i) {
    const int expert = first_expert + i / 4 / wide * 16 + i % 4 / 2 * 8 + g;
    const int token = first_token + i / 4 % wide * 8 + 2 * j + i % 2;
    if (expert < experts && token < arguments.tokens) {
      reinterpret_cast<float*>(arguments.parts.row(token, blockIdx.y))[expert] =
          sums[i / 4 / wide][i / 4 % wide][i % 4];
    }
  }
}

template <int high, int wide, int batch, bool shares>
void launch_tiles(Launcher& launcher, const TileRouterArguments& arguments) {
  constexpr int warps = 4;
  const int64_t blocks = int64_t{divide_up(arguments.parts.columns, 16 * high * (shares ? 1 : warps))} *
                         divide_up(arguments.tokens, 8 * wide);
  launcher.launch(tile_router_kernel<high, wide, batch, shares>,
                  {blocks_of(blocks, divide_up(arguments.router.columns, router_part_values)), 32 * warps},
                  arguments);
}

}  // namespace

void launch_token_router(Launcher& launcher, const TokenRouterArguments& arguments, int tokens) {
  const int rows = arguments.logits.columns + (arguments.shared_router.columns != 0 ? 1 : 0);
  launcher.launch(token_router_kernel, {blocks_of(rows, tokens), token_router_threads}, arguments);
}

void launch_tile_router(Launcher& launcher, const TileRouterArguments& arguments, bool batch_invariant) {
  if (arguments.tokens <= 32 && !batch_invariant) {
    launch_tiles<1, 1, 4, true>(launcher, arguments);
  } else if (arguments.tokens <= 256 && !batch_invariant) {
    launch_tiles<1, 2, 4, true>(launcher, arguments);
  } else if (arguments.tokens <= 128) {
    launch_tiles<1, 1, 8, false>(launcher, arguments);
  } else if (arguments.tokens <= 1024) {
    launch_tiles<1, 2, 4, false>(launcher, arguments);
  } else {
    launch_tiles<2, 4, 2, false>(launcher, arguments);
  }
}

}  // namespace gatefuse::cuda
