// The way of a product's input from the mail to shared memory.
#pragma once

#include "backends/cuda/layers/adapter.cuh"
#include "backends/cuda/matmul/vector/staged_span.cuh"

namespace gatefuse::cuda::layers {

// They follow the staged spans, if the input keeps them.
__device__ __forceinline__ float* kept_floats(const Worker& worker, const Input& input) {
  return reinterpret_cast<float*>(worker.scratch<StagedSpan>() + input.spans);
}

// The lane's two quads of a span. The two lanes of a group take its quads in turn, so that each load covers
// whole sectors.
struct LaneQuads {
  int place;  // counted from the input's start; absent past the end of a row
  float4 values[2] = {};
  float4 weights[2] = {};
  uint2 downs[2] = {};

  __device__ __forceinline__ static int offset() {
    return IntegerSpan::offset() - (IntegerSpan::has_low_bytes() ? 4 : 0);
  }

  __device__ __forceinline__ void start(const Input& input, const float* mail, const uint16_t* down,
                                        int span) {
    const bool is_first = span < input.first_spans;
    const int later = is_first ? 0 : span - input.first_spans;
    const int slot = input.slot_spans.quotient(later);
    const int column = (is_first ? span : later - slot * input.slot_spans.divisor) * span_values + offset();
    const int row = is_first ? 0 : input.first_columns + slot * input.slot_columns;
    place = column < (is_first ? input.first_columns : input.slot_columns) ? row + column : absent;
    values[0] = values[1] = weights[0] = weights[1] = {};
    fetch(mail);
    if (down != nullptr && place != absent) {
#pragma unroll
      for (int i = 0; i < 2; ++i) downs[i] = __ldg(reinterpret_cast<const uint2*>(down + place) + 2 * i);
    }
    if (input.norm_weight == nullptr || place == absent) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      weights[i] = __ldg(reinterpret_cast<const float4*>(input.norm_weight + place) + 2 * i);
  }

  __device__ __forceinline__ bool lacks() const { return is_missing(values[0]) | is_missing(values[1]); }

  __device__ __forceinline__ void fetch(const float* mail) {
    if (place == absent) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      values[i] = load_relaxed(reinterpret_cast<const float4*>(mail + place) + 2 * i);
  }
};

// Collects and rounds the warp's spans, each while the next is on its way. It calls `meanwhile` once the
// first is.
template <class Meanwhile>
__device__ __forceinline__ void stage_input(const Worker& worker, const Input& input, const uint16_t* down,
                                            Meanwhile meanwhile) {
  const float* mail = worker.mail(input.values);
  const int spans = input.spans;
  const bool norms = input.norm_weight != nullptr;
  const bool keeps_floats = input.keeps_floats;
  int span = worker.from_the_last();
  LaneQuads next{absent};
  if (span < spans) next.start(input, mail, down, span);
  meanwhile();
  float squares = 0;
  float inner = 0;
#pragma unroll 1
  for (; span < spans; span += Block::workers) {
    LaneQuads own = next;
    next.place = absent;
    if (span + Block::workers < spans) next.start(input, mail, down, span + Block::workers);
#pragma unroll 1
    while (true) {
      const bool lacks = own.lacks();
      if (!__any_sync(all_lanes, lacks)) break;
      if (lacks) own.fetch(mail);
      if (next.lacks()) next.fetch(mail);
    }
    if (next.lacks()) next.fetch(mail);
    if (norms) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        squares = add_dot(squares, own.values[i], own.values[i]);
        own.values[i] = own.values[i] * own.weights[i];
        float* kept = kept_floats(worker, input) + span * span_values + LaneQuads::offset() + 8 * i;
        if (keeps_floats) *reinterpret_cast<float4*>(kept) = own.values[i];
      }
    }
    if (down != nullptr && own.place != absent)
      inner = add_dot_of_halves(add_dot_of_halves(inner, own.downs[0], own.values[0]), own.downs[1],
                                own.values[1]);
    IntegerSpan rounded;
    rounded.round(own.values);
    const uint32_t second = rounded.words[2];
    rounded.words[2] = rounded.words[1];
    rounded.words[1] = second;
    store_span(worker.scratch<StagedSpan>()[span], rounded);
  }
  if (down != nullptr) {
    inner = warp_sum(inner);
    if (threadIdx.x % 32 == 0) worker.memory.inner_parts[worker.warp] = inner;
  }
  if (norms) {
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) reinterpret_cast<float*>(worker.memory.squares)[worker.warp] = squares;
  }
}

}  // namespace gatefuse::cuda::layers
