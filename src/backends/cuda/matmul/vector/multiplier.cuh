// The warps of a vector block that multiply. They know of the work only what each parcel's head says.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/vector/shares.cuh"
#include "backends/cuda/matmul/vector/staged_span.cuh"
#include "backends/cuda/ptx/late_release.cuh"
#include "formats/list.h"

namespace gatefuse::cuda {

// Of the lane's 8 values in a span of the inputs; null past the end of a row.
__device__ __forceinline__ const float4* input_address(const VectorArguments& arguments, int span) {
  const bool is_second =
      arguments.matrices[1].first_input_span != 0 && span >= arguments.matrices[1].first_input_span;
  const VectorMatrix& matrix = arguments.matrices[is_second ? 1 : 0];
  const int own = span - matrix.first_input_span;
  const int slot = __float2int_rz(__fdividef(own + 0.5F, matrix.weights.spans));
  const int column = (own - slot * matrix.weights.spans) * span_values + IntegerSpan::offset();
  if (span >= arguments.input_spans || column >= matrix.x.columns) return nullptr;
  return reinterpret_cast<const float4*>(matrix.x.row(0, slot)) + column / 4;
}

// Waits, and rounds the warp's spans, `batch` at a time. With a norm, it returns the warp's squares.
template <int batch, bool norms>
__device__ __forceinline__ float stage_inputs(const VectorArguments& arguments, int warp, StagedSpan* staged,
                                              uint64_t* clock) {
  const auto* norm = reinterpret_cast<const float4*>(arguments.norm_weight.data) + IntegerSpan::offset() / 4;
  float squares = 0;
  int first = warp;
#pragma unroll 1
  do {
    const float4* from[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int span = first + i * VectorBlock::multipliers;
      from[i] = unforeseen(input_address(arguments, span));
      if (norms && from[i] != nullptr) prefetch_to_l2(norm + span * (span_values / 4));
    }
    if (first == warp) await_and_release_if(arguments.releases_at_once(), clock, 32 * VectorBlock::copiers);
    float4 x[batch][2];
    float4 weights[batch][2];
#pragma unroll
    for (int i = 0; i < 2 * batch; ++i) {
      const int span = first + i / 2 * VectorBlock::multipliers;
      const bool exists = from[i / 2] != nullptr;
      x[i / 2][i % 2] = exists ? __ldca(from[i / 2] + i % 2) : float4{};
      if constexpr (norms) weights[i / 2][i % 2] = exists ? norm[span * (span_values / 4) + i % 2] : float4{};
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int span = first + i * VectorBlock::multipliers;
      if (span >= arguments.input_spans) break;
      if constexpr (norms) {
        squares = add_dot(add_dot(squares, x[i][0], x[i][0]), x[i][1], x[i][1]);
        x[i][0] = x[i][0] * weights[i][0];
        x[i][1] = x[i][1] * weights[i][1];
      }
      IntegerSpan rounded;
      rounded.round(x[i]);
      store_span(staged[span], rounded);
    }
  } while ((first += batch * VectorBlock::multipliers) < arguments.input_spans);
  return squares;
}

// Every `step`th span of a parcel, from `span` on, which ends past the last. Returns a share of the sums of
// the lane's two rows.
template <class Format>
__device__ __forceinline__ float2 multiply_spans(const Parcel& parcel, int& span, int spans, int step,
                                                 const StagedSpan* staged) {
  float2 total{};
  if constexpr (Format::quantized) {
    const int lane = threadIdx.x % 32;
    const uint2 rows = *reinterpret_cast<const uint2*>(parcel.rows[lane / 4]);
#pragma unroll 1
    do {
      const TokenSpan<Format> operand = load_span<Format>(staged[parcel.first_input_span + span]);
      const uint32_t skipped = span * Chunk<Format>::bytes;
      const float2 sum =
          operand.multiply({rows.x + skipped, rows.y + skipped}, parcel.values - span * span_values);
      total = {total.x + sum.x, total.y + sum.y};
    } while ((span += step) < spans);
  }
  return total;
}

__device__ __forceinline__ int count_parcels(const VectorArguments& arguments) {
  int parcels = 0;
#pragma unroll 1
  for (int index = 0; index < arguments.matrix_count; ++index) {
    const Share share(arguments, index);
    parcels += share.strips() * (arguments.combines ? share.matrix.slots : 1) * share.matrix.row_parcels;
  }
  return parcels;
}

// The spans of a team's parcels are dealt out in turn, and this warp starts with `span`. `parcels` counts
// from the team's first. `sums` is the warp's first in [strip][warp][row].
__device__ __forceinline__ void multiply_parcels(const VectorArguments& arguments, int span, int parcels,
                                                 Ring ring, const StagedSpan* staged, float* sums) {
  const int lane = threadIdx.x % 32;
  float* own_sums = sums + lane % 2 * warp_pairs + lane / 4;
  if (parcels < arguments.lead_parcels) release_next_kernel();
#pragma unroll 1
  for (; parcels > 0; parcels -= arguments.teams, ring.release()) {
    if (parcels == arguments.lead_parcels) release_next_kernel();
    ring.await_full();
    const auto& parcel = shared_object<Parcel>(ring.stage());
    const int spans = __shfl_sync(all_lanes, parcel.spans, 0);
    if (span < spans) {
      float2 total{};
      switch (static_cast<Type>(__shfl_sync(all_lanes, static_cast<int>(parcel.format), 0))) {
#define GATEFUSE_CASE(Format)                                                                   \
  case formats::Format::type:                                                                   \
    total = multiply_spans<formats::Format>(parcel, span, spans, arguments.team_warps, staged); \
    break;
        GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_CASE)
#undef GATEFUSE_CASE
        default:
          __builtin_unreachable();
      }
      // Even lanes keep the first side and odd lanes the second.
      const bool is_even = lane % 2 == 0;
      float sum = (is_even ? total.x : total.y) + __shfl_xor_sync(all_lanes, is_even ? total.y : total.x, 1);
      sum += __shfl_xor_sync(all_lanes, sum, 2);
      float& kept = own_sums[parcel.strip * VectorBlock::strip_sums];
      if (lane % 4 < 2) kept = fmaf(sum, parcel.weights[lane % 2], kept);
    }
    span -= spans;
  }
}

}  // namespace gatefuse::cuda
