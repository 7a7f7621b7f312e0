// Makes a tile's operands. A warp reads a token's span in order, which takes a quarter of the cache lookups
// that the operands' order would, and leaves it in shared memory for all teams.
#pragma once

#include "backends/cuda/matmul/stream/items.cuh"
#include "backends/cuda/matmul/stream/products.cuh"

namespace gatefuse::cuda {

// Where a member's span of the tile passes through shared memory. A token's span lies as [quarter][j][step],
// and odd tokens swap the halves of a group to reach other banks.
struct SpanScratch {
  uint32_t start;
  uint32_t pitch;  // between tokens
  float* scales;   // of each token
  float* squares;
};

// Past L1. Runs of 16-bit values leave their bits in the first two floats.
__device__ __forceinline__ void load_run(const float4* run, float4& values) { values = __ldcg(run); }
__device__ __forceinline__ void load_run(const float2* run, float4& values) {
  const float2 bits = __ldcg(run);
  values = {bits.x, bits.y, 0, 0};
}

// Rounds every `teams`th token from `first_token` on. `x_row` is that of token lane % 8. A lane has four
// values in each half of the span. The launch has made sure of aligned runs, and of an f32 norm.
__device__ __forceinline__ void round_tokens(const StreamArguments& arguments, const char* x_row,
                                             int first_token, int tokens, int span,
                                             const SpanScratch& scratch) {
  constexpr int batch = 4;
  constexpr int half_span = span_values / 2;
  const View& x = arguments.x;
#pragma unroll 1
  for (; first_token < tokens; first_token += batch * arguments.teams) {
    const int lane = pinned(threadIdx.x) % 32;
    const uint32_t first = span * span_values + 4 * lane;
    const bool exists[2] = {first < x.columns, first + half_span < x.columns};
    const auto own_row = reinterpret_cast<uintptr_t>(x_row);
    const auto* norm = reinterpret_cast<const float4*>(arguments.norm_weight.data);
    const uint32_t place = takes_neighbours(arguments.format)
                               ? lane / 4 % 4 * 128 + lane / 16 * 32 + lane % 4 * 8
                               : lane / 8 * 128 + lane % 8 * 8;
    const auto token_of = [&](int i) { return first_token + i * arguments.teams; };
    float4 values[batch][2] = {};
    const auto load_all = [&]<class Run>(Run) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const auto* runs =
            reinterpret_cast<const Run*>(__shfl_sync(all_lanes, own_row, token_of(i))) + first / 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (exists[half] && token_of(i) < tokens) load_run(runs + half * half_span / 4, values[i][half]);
        }
      }
    };
    x.type == Type::f32 ? load_all(float4{}) : load_all(float2{});
    float4 weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights[half] =
          norm != nullptr && exists[half] ? __ldg(norm + (first + half * half_span) / 4) : float4{};
    const auto widen = [&](auto unpack) {
#pragma unroll
      for (int i = 0; i < 2 * batch; ++i) {
        float4& run = values[i / 2][i % 2];
        const float2 low = unpack(__float_as_uint(run.x));
        const float2 high = unpack(__float_as_uint(run.y));
        run = {low.x, low.y, high.x, high.y};
      }
    };
    if (x.type == Type::f16) widen([](uint32_t bits) { return unpack_halves(bits); });
    if (x.type == Type::bf16) widen([](uint32_t bits) { return unpack_bfloats(bits); });

    if (norm != nullptr) {
      float squares[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        squares[i] = add_dot(add_dot(0, values[i][0], values[i][0]), values[i][1], values[i][1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) values[i][half] = values[i][half] * weights[half];
      }
      // Each of the first exchanges halves the tokens that a lane keeps.
#pragma unroll
      for (int kept = batch / 2; kept > 0; kept /= 2) {
        const bool keeps_upper = (lane & 8 * kept) != 0;
#pragma unroll
        for (int i = 0; i < kept; ++i) {
          const float given = keeps_upper ? squares[i] : squares[kept + i];
          squares[i] =
              (keeps_upper ? squares[kept + i] : squares[i]) + __shfl_xor_sync(all_lanes, given, 8 * kept);
        }
      }
#pragma unroll
      for (int distance = 4; distance > 0; distance /= 2)
        squares[0] += __shfl_xor_sync(all_lanes, squares[0], distance);
      if (lane % 8 == 0 && token_of(lane / 8) < tokens) scratch.squares[token_of(lane / 8)] = squares[0];
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int token = token_of(i);
      if (i == batch / 2 && token >= tokens) break;
      const Range range = Range::of(warp_peak(raise_peak(raise_peak(0, values[i][0]), values[i][1])));
      if (lane == 0 && token < tokens) scratch.scales[token] = range.inverse();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 scaled = values[i][half] * range.factor();
        const uint2 halves{pack_halves(scaled.x, scaled.z), pack_halves(scaled.y, scaled.w)};
        if (token < tokens)
          write_shared_64(scratch.start + token * scratch.pitch + (place ^ token % 2 * 16) + half * 64,
                          halves);
      }
    }
  }
}

// From the squares of all spans, for a token that lanes 8 apart agree on.
__device__ __forceinline__ float inverse_rms(const StreamArguments& arguments, const StreamMemory& memory,
                                             int token, int lane) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < StreamTile::most_multipliers; first += 4) {
    const int member = first + lane / 8;
    if (member < arguments.part_spans) sum += memory.squares[member][token];
  }
  sum += __shfl_xor_sync(all_lanes, sum, 8);
  sum += __shfl_xor_sync(all_lanes, sum, 16);
  return rsqrtf(__fdividef(sum, arguments.x.columns) + arguments.eps);
}

// `source` is where the scratch memory has the tile's token lane % 8, or negative.
__device__ __forceinline__ TileOperands read_operands(const StreamArguments& arguments,
                                                      const StreamMemory& memory, int source,
                                                      const SpanScratch& scratch) {
  const int lane = pinned(threadIdx.x) % 32;
  TileOperands operands{};
  if (const int token = __shfl_sync(all_lanes, source, lane / 4); token >= 0) {
    const uint32_t start = fresh(scratch.start) + token * scratch.pitch + lane % 4 * 32;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 four = read_shared_128(start + (i + token) % 2 * 16 + i / 2 * 128);
      memcpy(operands.words + 4 * i, &four, sizeof(four));
    }
  }
  float scale = scratch.scales[max(source, 0)];
  // The sums of parts are divided later.
  if (arguments.norm_weight.data != nullptr && gridDim.x == 1)
    scale *= inverse_rms(arguments, memory, max(source, 0), lane);
  operands.scales = {__shfl_sync(all_lanes, scale, lane % 4 * 2),
                     __shfl_sync(all_lanes, scale, lane % 4 * 2 + 1)};
  // Or the compiler could put the reads off past a barrier.
#pragma unroll
  for (uint32_t& word : operands.words) word = fresh(word);
  return operands;
}

}  // namespace gatefuse::cuda
