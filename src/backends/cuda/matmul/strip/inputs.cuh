// Makes a tile's operands.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/matmul/stream/products.cuh"
#include "backends/cuda/matmul/strip/arguments.h"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda::strip {

// From a row of activations that a kernel has rounded, or a negative one.
__device__ __forceinline__ void load_operands(const Activations& x, int row, int span,
                                              TileOperands& operands) {
  const int j = threadIdx.x % 4;
  const auto* from =
      reinterpret_cast<const uint32_t*>(x.values + int64_t{row} * x.row_values + span * span_values) + j;
#pragma unroll
  for (int i = 0; i < 32; ++i) operands.words[i] = row >= 0 ? from[4 * i] : 0;
  const int rows[2] = {__shfl_sync(all_lanes, row, 8 * j), __shfl_sync(all_lanes, row, 8 * j + 4)};
  operands.scales = {rows[0] >= 0 ? x.scales[rows[0]] : 0, rows[1] >= 0 ? x.scales[rows[1]] : 0};
}

// Activations that no kernel has rounded. A warp reads each token's span in order, which takes a quarter of
// the cache lookups that the operands' order would, and sorts it in shared memory. A lane has four values in
// each half of the span. The launch has made sure of aligned runs, and of an f32 norm.
class TileInputs {
 public:
  // `slot` is that of token lane / 4.
  __device__ __forceinline__ TileInputs(const Arguments& arguments, Slot slot, int span)
      : norms_(arguments.norm_weight.data != nullptr) {
    tokens_ = __popc(__ballot_sync(all_lanes, slot.token >= 0)) / 4;
    const View& x = arguments.x;
    const int first = span * span_values + 4 * (threadIdx.x % 32);
    const bool exists[2] = {first < x.columns, first + half_span < x.columns};
    const auto own_row = reinterpret_cast<uintptr_t>(x.row(slot.token, slot.choice));
    // The bits wait in the values' own registers. With any more, the compiler would spill between the loads.
    const auto load_all = [&]<class Run>(Run) {
#pragma unroll
      for (int token = 0; token < Limits::tokens; ++token) {
        if (token == pass_tokens && tokens_ <= pass_tokens) break;
        const auto* runs =
            reinterpret_cast<const Run*>(__shfl_sync(all_lanes, own_row, 4 * token)) + first / 4;
        __builtin_assume(__isGlobal(runs));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Run run = exists[i] && token < tokens_ ? runs[i * half_span / 4] : Run{};
          memcpy(&values_[token][i], &run, sizeof(run));
        }
      }
    };
    x.type == Type::f32 ? load_all(uint4{}) : load_all(uint2{});
    if (const auto* weights = reinterpret_cast<const float4*>(arguments.norm_weight.data)) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        weights_[i] = exists[i] ? __ldg(weights + (first + i * half_span) / 4) : float4{};
    }
    if (x.type == Type::f16) widen([](uint32_t bits) { return unpack_halves(bits); });
    if (x.type == Type::bf16) widen([](uint32_t bits) { return unpack_bfloats(bits); });
  }

  // `scratch` is four spans of f16, `pitch` apart. With a norm, it returns the squares of token lane / 4.
  __device__ __forceinline__ float round(uint32_t scratch, uint32_t pitch, TileOperands& operands) {
    const int lane = threadIdx.x % 32;
    float squares[Limits::tokens] = {};
    operands = {};
#pragma unroll
    for (int first = 0; first < Limits::tokens; first += pass_tokens) {
      if (first != 0 && tokens_ <= first) break;
      auto* values = values_ + first;
      if (norms_) {
#pragma unroll
        for (int i = 0; i < 2 * pass_tokens; ++i) {
          float4& run = values[i / 2][i % 2];
          squares[first + i / 2] = add_dot(squares[first + i / 2], run, run);
          run = run * weights_[i % 2];
        }
      }
      // A span lies as [quarter][j][step], and odd tokens swap the halves of a group to reach other banks.
#pragma unroll
      for (int token = 0; token < pass_tokens; ++token) {
        const Range range =
            Range::of(warp_peak(raise_peak(raise_peak(0, values[token][0]), values[token][1])));
        if ((first + token) / 2 == lane % 4)
          (token % 2 == 0 ? operands.scales.x : operands.scales.y) = range.inverse();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float4 scaled = values[token][i] * range.factor();
          write_shared_64(
              scratch + token * pitch + ((lane / 8 * 128 + lane % 8 * 8) ^ token % 2 * 16) + i * 64,
              {pack_halves(scaled.x, scaled.z), pack_halves(scaled.y, scaled.w)});
        }
      }
      __syncwarp();
      if (const uint32_t token = lane / 4 - first; token < pass_tokens) {
        const uint32_t start = fresh(scratch) + token * pitch + lane % 4 * 32;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const uint4 four = read_shared_128(start + (i + token) % 2 * 16 + i / 2 * 128);
          memcpy(operands.words + 4 * i, &four, sizeof(four));
        }
      }
      __syncwarp();
    }
    return norms_ ? sum_by_token(squares) : 0;
  }

 private:
  static constexpr int half_span = span_values / 2;
  static constexpr int pass_tokens = Limits::tokens / 2;

  template <class Unpack>
  __device__ __forceinline__ void widen(Unpack unpack) {
#pragma unroll
    for (int i = 0; i < 2 * Limits::tokens; ++i) {
      if (i == 2 * pass_tokens && tokens_ <= pass_tokens) break;
      float4& run = values_[i / 2][i % 2];
      const float2 low = unpack(__float_as_uint(run.x));
      const float2 high = unpack(__float_as_uint(run.y));
      run = {low.x, low.y, high.x, high.y};
    }
  }

  // Over the warp. Each exchange halves the tokens that a lane keeps.
  __device__ __forceinline__ static float sum_by_token(float (&sums)[Limits::tokens]) {
#pragma unroll
    for (int kept = Limits::tokens / 2; kept > 0; kept /= 2) {
      const bool keeps_upper = (threadIdx.x & 4 * kept) != 0;
#pragma unroll
      for (int i = 0; i < kept; ++i) {
        const float given = keeps_upper ? sums[i] : sums[kept + i];
        sums[i] = (keeps_upper ? sums[kept + i] : sums[i]) + __shfl_xor_sync(all_lanes, given, 4 * kept);
      }
    }
    const float sum = sums[0] + __shfl_xor_sync(all_lanes, sums[0], 1);
    return sum + __shfl_xor_sync(all_lanes, sum, 2);
  }

  bool norms_;
  int tokens_;
  float4 values_[Limits::tokens][2] = {};  // or they would stay live from one tile to the next
  float4 weights_[2] = {};
};

}  // namespace gatefuse::cuda::strip
