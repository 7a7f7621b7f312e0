// One warp routes one token in registers, where RoutingArguments::has_few_experts. A lane owns neighbouring
// experts, so a tie goes to the lowest lane.
#pragma once

#include "backends/cuda/moe/ranking.cuh"

namespace gatefuse::cuda {

template <int owned, class Logit>
__device__ __forceinline__ void rank_owned(const RoutingArguments& routing, Choices& choices, Logit logit) {
  const int lane = threadIdx.x % 32;
  const int experts = routing.logits.columns;
  const auto expert = [&](int i) { return min(owned * lane + i, experts - 1); };
  const auto exists = [&](int i) { return owned * lane + i < experts; };
  const auto add_bias = [&](float(&values)[owned], const View& bias) {
    if (bias.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < owned; ++i) values[i] += load(bias.data, bias.type, expert(i));
  };

  float scores[owned];
#pragma unroll
  for (int i = 0; i < owned; ++i) scores[i] = logit(expert(i));
  add_bias(scores, routing.logit_bias);
  float largest = -INFINITY;
#pragma unroll
  for (float& score : scores) largest = fmaxf(largest, score = finite_logit(score));
  if (routing.score == Score::softmax) {
    largest = warp_largest(largest);
    float total = 0;
#pragma unroll
    for (int i = 0; i < owned; ++i) total += scores[i] = exists(i) ? expf(scores[i] - largest) : 0.0F;
    const float inverse_total = __frcp_rn(warp_sum(total));
#pragma unroll
    for (float& score : scores) score = __fmul_rn(score, inverse_total);
  } else {
#pragma unroll
    for (float& score : scores) score = sigmoid_score(score);
  }

  float ranks[owned];
  memcpy(ranks, scores, sizeof(ranks));
  add_bias(ranks, routing.selection_bias);
  uint32_t keys[owned];
#pragma unroll
  for (int i = 0; i < owned; ++i) keys[i] = exists(i) ? rank_key(ranks[i]) : 0;
#pragma unroll 1
  for (int rank = 0; rank < routing.top_k; ++rank) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    const uint32_t tied = __ballot_sync(all_lanes, best == __reduce_max_sync(all_lanes, best));
    int own = owned - 1;
    float score = scores[own];
#pragma unroll
    for (int i = owned - 2; i >= 0; --i) {
      own = keys[i] == best ? i : own;
      score = keys[i] == best ? scores[i] : score;
    }
    const bool wins = tied << (31 - lane) == 1U << 31;
#pragma unroll
    for (int i = 0; i < owned; ++i) keys[i] = wins && own == i ? 0 : keys[i];
    if (wins) {
      choices.ids[rank] = owned * lane + own;
      choices.weights[rank] = score;
    }
  }
}

// `logit(expert)` lacks only its bias.
template <class Logit>
__device__ __forceinline__ void select_among_few(const RoutingArguments& routing, Choices& choices,
                                                 Logit logit) {
  if (routing.logits.columns <= few_experts / 2) {
    rank_owned<few_experts / 64>(routing, choices, logit);
  } else {
    rank_owned<few_experts / 32>(routing, choices, logit);
  }
  weigh_choices(routing, choices);
}

}  // namespace gatefuse::cuda
