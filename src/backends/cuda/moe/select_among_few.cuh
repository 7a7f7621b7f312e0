// One warp routes one token in registers, where RoutingArguments::has_few_experts. A lane owns neighbouring
// experts, so a tie goes to the lowest lane.
#pragma once

#include "backends/cuda/moe/ranking.cuh"

namespace gatefuse::cuda {

template <int owned, class Logit>
__device__ __forceinline__ void rank_owned(const RoutingArguments& routing, float* scratch, Choices& choices,
                                           Logit logit) {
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
  // A stable sort, so that the loop need only look at the first key.
  uint32_t places[owned];
#pragma unroll
  for (int i = 0; i < owned; ++i) places[i] = i;
#pragma unroll
  for (int pass = 0; pass < owned; ++pass) {
#pragma unroll
    for (int i = pass % 2; i + 1 < owned; i += 2) {
      const uint32_t first = keys[i];
      const uint32_t place = places[i];
      const bool swaps = keys[i + 1] > first;
      keys[i] = max(first, keys[i + 1]);
      keys[i + 1] = min(first, keys[i + 1]);
      places[i] = swaps ? places[i + 1] : place;
      places[i + 1] = swaps ? place : places[i + 1];
    }
  }
  uint32_t order = 0;
#pragma unroll
  for (int i = 0; i < owned; ++i) {
    order |= places[i] << 4 * i;
    scratch[owned * lane + i] = scores[i];
  }
  const uint32_t own_bit = 1U << lane;
#pragma unroll 2
  for (int rank = 0; rank < routing.top_k; ++rank) {
    const uint32_t tied = __ballot_sync(all_lanes, keys[0] == __reduce_max_sync(all_lanes, keys[0]));
    const bool wins = (tied & (2 * own_bit - 1)) == own_bit;
    if (wins) choices.ids[rank] = owned * lane + order % 16;
#pragma unroll
    for (int i = 0; i < owned; ++i) keys[i] = !wins ? keys[i] : i + 1 < owned ? keys[i + 1] : 0;
    order = wins ? order >> 4 : order;
  }
}

// `logit(expert)` lacks only its bias. It fills in the ids, and leaves `few_experts` scores in `scratch`.
template <class Logit>
__device__ __forceinline__ void select_among_few(const RoutingArguments& routing, float* scratch,
                                                 Choices& choices, Logit logit) {
  if (routing.logits.columns <= few_experts / 2) {
    rank_owned<few_experts / 64>(routing, scratch, choices, logit);
  } else {
    rank_owned<few_experts / 32>(routing, scratch, choices, logit);
  }
}

}  // namespace gatefuse::cuda
