// The delta rule for one token. A block keeps one head's state in registers, which it loads while the
// projections are on their way. A warp has 8 of its rows, and a lane 4 of its columns.
#pragma once

#include "backends/cuda/layers/worker.cuh"

namespace gatefuse::cuda::layers {

// The last blocks have the fewest strips of the projections.
__device__ __forceinline__ int own_head() { return gridDim.x - 1 - blockIdx.x; }

// One of the channels of the head's q, k and v, which the first three groups of threads convolve.
class DeltaChannel {
 public:
  __device__ __forceinline__ DeltaChannel(const Delta& delta, const Token& token, int head, int key_head) {
    const int part = threadIdx.x / Delta::largest_head;
    const int index = threadIdx.x % Delta::largest_head;
    const int keys = delta.key_heads * delta.key_size;
    stride_ = 2 * keys + delta.heads * delta.value_size;
    if (part > 2 || index >= (part == 2 ? delta.value_size : delta.key_size)) return;
    channel = part * keys + (part == 2 ? head * delta.value_size : key_head * delta.key_size) + index;
    taps_ = __ldg(reinterpret_cast<const float4*>(delta.taps) + channel);
    if (token.fresh) return;
#pragma unroll
    for (int i = 0; i < Delta::width - 1; ++i) past_[i] = __ldcg(cells(delta, token) + i * stride_);
  }

  __device__ __forceinline__ float sum_of_past() const {
    return fmaf(taps_.z, past_[2], fmaf(taps_.y, past_[1], taps_.x * past_[0]));
  }
  __device__ __forceinline__ float output(float of_past, float input) const {
    const float sum = fmaf(taps_.w, input, of_past);
    return sum * logistic(sum);
  }
  __device__ __forceinline__ void push(const Delta& delta, const Token& token, float input) const {
#pragma unroll
    for (int i = 0; i < Delta::width - 1; ++i)
      cells(delta, token)[i * stride_] = i + 2 < Delta::width ? past_[i + 1] : input;
  }

  int channel = absent;

 private:
  __device__ __forceinline__ float* cells(const Delta& delta, const Token& token) const {
    return delta.past + token.state_slot * delta.past_stride + channel;
  }

  int stride_;
  float4 taps_{};
  float past_[Delta::width - 1] = {};
};

// By one warp: the head's results. The new state's product with q is the old one's, plus the correction times
// k . q. `gates` has the share of the state that is kept and the strength.
__device__ __forceinline__ void finish_delta_head(const Worker& worker, const Delta& delta, float2 gates) {
  const int lane = threadIdx.x % 32;
  const DeltaScratch& scratch = *worker.scratch<DeltaScratch>();
  const bool has_quad = 4 * lane < delta.value_size;
  const int column = own_head() * delta.value_size + 4 * lane;
  const float* gate = worker.mail(delta.gate) + column;
  float4 logits = has_quad ? load_relaxed(reinterpret_cast<const float4*>(gate)) : float4{};
  const float4 weight =
      has_quad ? __ldg(reinterpret_cast<const float4*>(delta.norm_weight) + lane) : float4{};
  const float4 q = scratch.convolved[0][lane];
  const float4 k = scratch.convolved[1][lane];
  const float q_factor = rsqrtf((warp_sum(add_dot(0, q, q)) + delta.eps) * delta.key_size);
  const float k_factor = rsqrtf(warp_sum(add_dot(0, k, k)) + delta.eps);
  const float overlap = warp_sum(add_dot(0, q, k));
  float4 recalled{};
  float4 read{};
#pragma unroll 4
  for (int warp = 0; warp < Block::workers; ++warp) {
    recalled = add_scaled(recalled, scratch.products[warp][0][lane], 1);
    read = add_scaled(read, scratch.products[warp][1][lane], 1);
  }
  const float4 correction =
      add_scaled(scratch.convolved[2][lane], recalled, -gates.x * k_factor) * (gates.y * k_factor);
  worker.memory.corrections[lane] = correction;
  const float4 result = add_scaled(read * gates.x, correction, overlap) * q_factor;
  const float factor = rsqrtf(__fdividef(warp_sum(add_dot(0, result, result)), delta.value_size) + delta.eps);
  logits = collect_one(logits, gate);
  const auto share = [&](float logit) { return (delta.logistic_gate ? 1 : logit) * logistic(logit); };
  if (has_quad) {
    post(worker.mail(delta.out) + column,
         result * factor * weight *
             float4{share(logits.x), share(logits.y), share(logits.z), share(logits.w)});
  }
  __syncwarp();
}

__device__ __forceinline__ void run_delta(const Worker& worker, const Delta& delta) {
  constexpr int own_rows = Delta::largest_head / Block::workers;
  Memory& memory = worker.memory;
  const Token& token = memory.token;
  const int lane = threadIdx.x % 32;
  const int head = own_head();
  if (head >= delta.heads || token.state_slot < 0) {
    if (head < delta.heads && threadIdx.x < delta.value_size)
      post(worker.mail(delta.out) + head * delta.value_size + threadIdx.x, 0.0F);
    __syncwarp();
    return synchronize_workers();
  }
  DeltaScratch& scratch = *worker.scratch<DeltaScratch>();
  const uint32_t group = static_cast<uint32_t>(delta.heads) / delta.key_heads;
  const int key_head = delta.tiled_heads ? static_cast<uint32_t>(head) % delta.key_heads : head / group;
  const DeltaChannel own(delta, token, head, key_head);
  const bool has_cells = own_rows * worker.warp < delta.key_size && 4 * lane < delta.value_size;
  const int row_quads = delta.value_size / 4;
  float4* cells = reinterpret_cast<float4*>(delta.state + token.state_slot * delta.state_stride) +
                  (head * delta.key_size + own_rows * worker.warp) * row_quads + lane;
  float4 state[own_rows];
#pragma unroll
  for (int i = 0; i < own_rows; ++i)
    state[i] = has_cells && !token.fresh ? __ldcs(cells + i * row_quads) : float4{};

  // The heads of a group all read the past of q and k, so only the last to have used it may write it.
  const bool convolves = threadIdx.x < 3 * Delta::largest_head;
  const bool is_gating = threadIdx.x == Block::worker_threads - 1;
  float* convolved = reinterpret_cast<float*>(scratch.convolved) + threadIdx.x;
  if (convolves) *convolved = own.sum_of_past();
  const float decay_bias = __ldg(delta.decay_bias + head);
  const float decay_scale = __ldg(delta.decay_scale + head);
  synchronize_workers();
  const uint32_t earlier = is_gating ? atomicInc(delta.arrivals + key_head, group - 1) : 0;
  float inputs[2] = {own.channel != absent || is_gating ? missing() : 0, is_gating ? missing() : 0};
  collect(inputs, [&](int i) {
    return worker.mail(i == 1      ? delta.strength + head
                       : is_gating ? delta.decay + head
                                   : delta.channels + own.channel);
  });
  if (convolves) *convolved = own.output(*convolved, inputs[0]);
  if (is_gating) {
    const float rate = inputs[0] + decay_bias;
    scratch.gates = {expf(decay_scale * (fmaxf(rate, 0) + log1pf(expf(-fabsf(rate))))), logistic(inputs[1])};
    memory.is_last = earlier == group - 1;
  }
  __syncwarp();
  synchronize_workers();

  const float2 gates = scratch.gates;
  float k[own_rows];
  float4 recalled{};
  float4 read{};
#pragma unroll
  for (int i = 0; i < own_rows; ++i) {
    const auto of_row = [&](int part) {
      return reinterpret_cast<const float*>(scratch.convolved[part])[own_rows * worker.warp + i];
    };
    k[i] = of_row(1);
    recalled = add_scaled(recalled, state[i], k[i]);
    read = add_scaled(read, state[i], of_row(0));
  }
  scratch.products[worker.warp][0][lane] = recalled;
  scratch.products[worker.warp][1][lane] = read;
  synchronize_workers();
  if (worker.warp == Block::workers - 1) finish_delta_head(worker, delta, gates);
  synchronize_workers();

  const float4 correction = memory.corrections[lane];
#pragma unroll
  for (int i = 0; i < own_rows; ++i) {
    if (has_cells) __stcs(cells + i * row_quads, add_scaled(state[i] * gates.x, correction, k[i]));
  }
  if (own.channel != absent && (threadIdx.x >= 2 * Delta::largest_head || memory.is_last))
    own.push(delta, token, inputs[0]);
  __syncwarp();
}

}  // namespace gatefuse::cuda::layers
