// What a thread holds of a head, in a block that keeps its state in registers.
#pragma once

#include "backends/cuda/recurrence/fused/head_state.cuh"

namespace gatefuse::cuda::delta::head_state {

// Half of the threads convolve q, and the others k and v.
struct OwnChannels {
  __device__ __forceinline__ OwnChannels(const Arguments& arguments, const Stretch& stretch, int key_head,
                                         int head)
      : has_key(index < arguments.q.columns),
        has_value(has_k && index < arguments.v.columns),
        key_channel((has_k ? arguments.key_channel(key_head) : arguments.query_channel(key_head)) + index),
        value_channel(arguments.value_channel(head) + index) {
    if (has_key) key.load_past(arguments, stretch, key_channel);
    if (has_value) value.load_past(arguments, stretch, value_channel);
  }

  // Apart, so that the state's loads can go first.
  __device__ __forceinline__ void load_taps(const Arguments& arguments) {
    if (has_key) key.load_taps(arguments, key_channel);
    if (has_value) value.load_taps(arguments, value_channel);
  }

  __device__ __forceinline__ void convolve(float key_input, float value_input, Convolved& into) const {
    reinterpret_cast<float*>(into.q_and_k)[threadIdx.x] = key.output(key_input);
    if (has_k) reinterpret_cast<float*>(into.v)[index] = value.output(value_input);
  }

  __device__ __forceinline__ void push(float key_input, float value_input) {
    key.push(key_input);
    value.push(value_input);
  }

  // The heads of a group share q and k, so only one stores their past.
  __device__ __forceinline__ void store_past(const Arguments& arguments, int slot, bool with_key) const {
    if (has_key && with_key) key.store_past(arguments, slot, key_channel);
    if (has_value) value.store_past(arguments, slot, value_channel);
  }

  int index = threadIdx.x % size;
  bool has_k = threadIdx.x >= size;
  bool has_key;
  bool has_value;
  int key_channel;
  int value_channel;
  Channel<usual_width> key;
  Channel<usual_width> value;
};

// Four columns of one part of the state's rows.
struct OwnState {
  __device__ __forceinline__ OwnState(const Arguments& arguments, const Stretch& stretch, int head)
      : has_quad(4 * quad < arguments.v.columns) {
    const Column old_cells = column(arguments, stretch.slot, head, !stretch.fresh);
#pragma unroll
    for (int i = 0; i < own_rows; ++i) cells[i] = old_cells.load_once(row(i));
  }

  __device__ __forceinline__ void store(const Arguments& arguments, int slot, int head,
                                        bool wanted = true) const {
    const Column new_cells = column(arguments, slot, head, wanted);
#pragma unroll
    for (int i = 0; i < own_rows; ++i) new_cells.store_once(row(i), cells[i]);
  }

  int quad = threadIdx.x / 32 * 4 + threadIdx.x % 4;
  int part = threadIdx.x % 32 / 4;
  bool has_quad;
  float4 cells[own_rows];

 private:
  __device__ __forceinline__ static int row(int i) { return i / 4 * 4 * parts + i % 4; }

  __device__ __forceinline__ Column column(const Arguments& arguments, int slot, int head,
                                           bool wanted) const {
    return {arguments.state_row(slot, head, 4 * part), arguments.state.strides[1], 4 * quad,
            has_quad && wanted ? arguments.q.columns - 4 * part : 0};
  }
};

// Leaves each warp's share of the results' squares in `squares`.
__device__ __forceinline__ void note_squares(float4 result, float4 (&squares)[warps / 4]) {
  float own = add_dot(0, result, result);
  own += __shfl_xor_sync(all_lanes, own, 1);
  own += __shfl_xor_sync(all_lanes, own, 2);
  if (threadIdx.x % 32 == 0) reinterpret_cast<float*>(squares)[threadIdx.x / 32] = own;
}

__device__ __forceinline__ float norm_factor(const Arguments& arguments, const float4 (&squares)[warps / 4]) {
  const float4 ones{1, 1, 1, 1};
  const float sum = add_dot(0, squares[0], ones) + add_dot(0, squares[1], ones);
  return rsqrtf(__fdividef(sum, arguments.v.columns) + arguments.eps);
}

}  // namespace gatefuse::cuda::delta::head_state
