// What a token goes through on its way to the rule.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/recurrence/fused/arguments.h"
#include "backends/cuda/recurrence/fused/column.cuh"

namespace gatefuse::cuda::delta {

// Half the instructions of `logistic`, which spends the rest on results below f32's normal range.
__device__ __forceinline__ float quick_logistic(float value) {
  float share = value * -static_cast<float>(M_LOG2E);
  asm("ex2.approx.ftz.f32 %0, %0;\nadd.f32 %0, %0, 1.0;\nrcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  return share;
}

__device__ __forceinline__ float silu(float value) { return value * quick_logistic(value); }

__device__ __forceinline__ float output_gate(const Arguments& arguments, float logit) {
  return (arguments.logistic_gate ? 1 : logit) * quick_logistic(logit);
}

__device__ __forceinline__ float* floats_at(char* row, int index) {
  return reinterpret_cast<float*>(row) + index;
}

// The convolution of one channel. A narrower one uses the ends of the arrays.
template <int width>
struct Channel {
  float taps[width] = {};
  float past[width - 1] = {};

  __device__ __forceinline__ void load_taps(const Arguments& arguments, int channel) {
    const int unused = width - arguments.taps.columns;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (i >= unused) taps[i] = load(arguments.taps.row(channel), arguments.taps.type, i - unused);
    }
  }

  // Calls body(i, cell) for each entry of `past` that the state has.
  template <class Body>
  __device__ __forceinline__ static void for_cells(const Arguments& arguments, int slot, int channel,
                                                   Body body) {
    const int unused = width - arguments.taps.columns;
#pragma unroll
    for (int i = 0; i < width - 1; ++i) {
      if (i >= unused) body(i, floats_at(arguments.past.row(slot, i - unused), channel));
    }
  }

  __device__ __forceinline__ void load_past(const Arguments& arguments, const Stretch& stretch, int channel) {
    if (stretch.fresh) return;
    for_cells(arguments, stretch.slot, channel, [&](int i, const float* cell) { past[i] = __ldcg(cell); });
  }

  __device__ __forceinline__ void store_past(const Arguments& arguments, int slot, int channel) const {
    for_cells(arguments, slot, channel, [&](int i, float* cell) { *cell = past[i]; });
  }

  __device__ __forceinline__ float output(float input) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < width - 1; ++i) sum = fmaf(taps[i], past[i], sum);
    return silu(fmaf(taps[width - 1], input, sum));
  }

  __device__ __forceinline__ void push(float input) {
#pragma unroll
    for (int i = 0; i < width - 1; ++i) past[i] = i + 2 < width ? past[i + 1] : input;
  }
};

// Of one head.
struct Decay {
  float bias;
  float scale;

  __device__ __forceinline__ Decay(const Arguments& arguments, int head)
      : bias(load(arguments.decay_bias.data, arguments.decay_bias.type, head)),
        scale(load(arguments.decay_scale.data, arguments.decay_scale.type, head)) {}

  // The share of the state that outlasts a token.
  __device__ __forceinline__ float kept(float logit) const {
    const float rate = logit + bias;
    return expf(scale * (fmaxf(rate, 0) + log1pf(expf(-fabsf(rate)))));
  }
};

}  // namespace gatefuse::cuda::delta
