// One warp routes one token among any number of experts. Lane l owns experts l, l + 32 and so on.
#pragma once

#include "backends/cuda/moe/select_among_few.cuh"

namespace gatefuse::cuda {

// Calls take(rank, index) in all lanes for the `wanted` largest keys, and sets those to 0.
template <class Take>
__device__ __forceinline__ void take_largest(uint32_t* keys, int count, int wanted, Take take) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int rank = 0; rank < wanted; ++rank) {
    uint32_t best = 0;
    int best_index = 0;
#pragma unroll 1
    for (int first = lane; first < count; first += 128) {
      uint32_t four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = first + 32 * i < count ? keys[first + 32 * i] : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        best_index = four[i] > best ? first + 32 * i : best_index;
        best = max(best, four[i]);
      }
    }
    const bool is_best = best == __reduce_max_sync(all_lanes, best);
    const int winner = __reduce_min_sync(all_lanes, is_best ? best_index : INT_MAX);
    if (winner % 32 == lane) keys[winner] = 0;
    take(rank, winner);
  }
  __syncwarp();
}

// Zeroes the keys of all experts outside the best groups.
__device__ __forceinline__ void keep_best_groups(const RoutingArguments& routing, uint32_t* keys,
                                                 uint32_t* group_keys) {
  const int lane = threadIdx.x % 32;
  const int experts = routing.logits.columns;
  const int members = experts / routing.groups;
  __syncwarp();
  for (int group = lane; group < routing.groups; group += 32) {
    uint32_t best = 0;
    uint32_t second = 0;
    // Each lane starts at another member, and so in another bank.
    for (int i = 0, member = lane % members; i < members;
         ++i, member = member + 1 == members ? 0 : member + 1) {
      const uint32_t key = keys[group * members + member];
      second = max(second, min(best, key));
      best = max(best, key);
    }
    group_keys[group] = rank_key(from_rank_key(best) + (members > 1 ? from_rank_key(second) : 0.0F));
  }
  take_largest(group_keys, routing.groups, routing.top_groups, [](int, int) {});
  for (int expert = lane; expert < experts; expert += 32) {
    if (group_keys[expert / members] != 0) keys[expert] = 0;
  }
}

// One warp brings a token's logits into the scratch memory.
__device__ __forceinline__ void stage_logits(const RoutingArguments& routing, int token, float* scratch) {
  constexpr int batch = 8;
  const View& logits = routing.logits;
#pragma unroll 1
  for (int expert = threadIdx.x % 32 * 4; expert < logits.columns; expert += 128) {
    float4 sum{};
    if (routing.parts == 1) sum = load_four(logits, logits.row(token), expert);
#pragma unroll 1
    for (int first = 0; first < routing.parts && routing.parts > 1; first += batch) {
      const char* row = logits.row(token, first) + 4 * expert;
      float4 parts[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i, row += logits.strides[1])
        parts[i] = first + i < routing.parts ? *reinterpret_cast<const float4*>(row) : float4{};
#pragma unroll
      for (const float4 part : parts) sum = add_scaled(sum, part, 1.0F);
    }
    *reinterpret_cast<float4*>(scratch + expert) = sum;
  }
  __syncwarp();
}

// The staged logits are multiplied by `scale()`, which is asked for as late as can be, before their bias is
// added.
template <class Scale>
__device__ __forceinline__ void select_experts(const RoutingArguments& routing, Scale& scale, float* scratch,
                                               Choices& choices) {
  if (routing.has_few_experts()) {
    return select_among_few(
        routing, true, scratch + few_experts, choices, [&](int expert) { return scratch[expert]; }, scale);
  }
  const float logit_scale = scale();
  const int lane = threadIdx.x % 32;
  const int experts = routing.logits.columns;
  float* scores = scratch;
  auto* keys = reinterpret_cast<uint32_t*>(scratch + experts);
  const bool is_softmax = routing.score == Score::softmax;

  float largest = -INFINITY;
#pragma unroll 4
  for (int expert = lane; expert < experts; expert += 32) {
    const float logit = finite_logit(with_bias(scores[expert] * logit_scale, routing.logit_bias, expert));
    scores[expert] = logit;
    largest = fmaxf(largest, logit);
  }
  float inverse_total = 1;
  if (is_softmax) {
    largest = warp_largest(largest);
    float total = 0;
#pragma unroll 4
    for (int expert = lane; expert < experts; expert += 32)
      total += scores[expert] = expf(scores[expert] - largest);
    inverse_total = __frcp_rn(warp_sum(total));
  }
#pragma unroll 4
  for (int expert = lane; expert < experts; expert += 32) {
    const float score = is_softmax ? __fmul_rn(scores[expert], inverse_total) : sigmoid_score(scores[expert]);
    scores[expert] = score;
    keys[expert] = rank_key(with_bias(score, routing.selection_bias, expert));
  }
  if (routing.groups > 1) keep_best_groups(routing, keys, keys + experts);
  take_largest(keys, experts, routing.top_k, [&](int rank, int expert) {
    if (lane == 0) choices.ids[rank] = expert;
  });
  weigh_choices(routing, scores, choices);
}

}  // namespace gatefuse::cuda
