// One warp routes one token in registers, where RoutingArguments::has_few_experts. A lane owns neighbouring
// experts, so a tie goes to the lowest lane.
#pragma once

#include "backends/cuda/moe/ranking.cuh"

namespace gatefuse::cuda {

// Under a softmax and without a bias for the choice, logits that are clearly apart rank as their scores do,
// and that is much quicker. Returns false if they are not.
template <int owned, class Logit, class Scale>
__device__ __forceinline__ bool rank_logits(const RoutingArguments& routing, bool weighs, Choices& choices,
                                            Logit logit, Scale& scale) {
  const int lane = threadIdx.x % 32;
  const int experts = routing.logits.columns;
  const int top_k = routing.top_k;
  float logits[owned];
  uint32_t keys[owned];
  int ranks[owned];
#pragma unroll
  for (int i = 0; i < owned; ++i) logits[i] = logit(min(owned * lane + i, experts - 1));
#pragma unroll
  for (int i = 0; i < owned; ++i) {
    keys[i] = owned * lane + i < experts ? rank_key(logits[i]) : 0;
    ranks[i] = top_k;
  }
  uint32_t ranked = 0;  // of the lane's rank
#pragma unroll 1
  for (int rank = 0; rank <= top_k; ++rank) {
    uint32_t best = keys[0];
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    best = __reduce_max_sync(all_lanes, best);
    ranked = lane == rank ? best : ranked;
#pragma unroll
    for (int i = 0; i < owned; ++i) {
      // Keys of 0 match once all are taken.
      ranks[i] = keys[i] == best && best != 0 ? rank : ranks[i];
      keys[i] = keys[i] == best ? 0 : keys[i];
    }
  }
  int taken = 0;
#pragma unroll
  for (int i = 0; i < owned; ++i) taken += ranks[i] < top_k ? 1 : 0;
  const float factor = scale();
  const float own = from_rank_key(ranked) * factor;
  const float largest = __shfl_sync(all_lanes, own, 0);
  // Scores could round to the same number or underflow, and logits that are not finite have rules of their
  // own.
  const bool is_clear =
      !(__shfl_down_sync(all_lanes, own, 1) >= own - 2e-6F) && own > fmaxf(largest - 70, -6e4F);
  if (__reduce_add_sync(all_lanes, lane < top_k && !is_clear ? few_experts : taken) != top_k) return false;
#pragma unroll
  for (int i = 0; i < owned; ++i) {
    if (ranks[i] < top_k) choices.ids[ranks[i]] = owned * lane + i;
  }
  if (weighs) {
    const float score = lane < top_k ? expf(own - largest) : 0.0F;
    float total = score;
    if (!routing.normalize) {
#pragma unroll
      for (int i = 0; i < owned; ++i) {
        if (ranks[i] == top_k && owned * lane + i < experts)
          total += expf(fmaxf(logits[i] * factor - largest, -INFINITY));
      }
    }
    choices.weights[lane] = score * __fdividef(routing.scale, warp_sum(total));
  }
  return true;
}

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

// A logit is `logit(expert) * scale()` and its bias. It fills in the ids and, if it `weighs`, the weights.
// `scratch` has room for `few_experts` scores.
template <class Logit, class Scale>
__device__ __forceinline__ void select_among_few(const RoutingArguments& routing, bool weighs, float* scratch,
                                                 Choices& choices, Logit logit, Scale&& scale) {
  const bool is_small = routing.logits.columns <= few_experts / 2;
  const bool is_done = routing.ranks_by_logits &&
                       (is_small ? rank_logits<few_experts / 64>(routing, weighs, choices, logit, scale)
                                 : rank_logits<few_experts / 32>(routing, weighs, choices, logit, scale));
  if (!is_done) {
    const auto scaled = [&, factor = scale()](int expert) { return logit(expert) * factor; };
    if (is_small) {
      rank_owned<few_experts / 64>(routing, scratch, choices, scaled);
    } else {
      rank_owned<few_experts / 32>(routing, scratch, choices, scaled);
    }
    if (weighs) weigh_choices(routing, scratch, choices);
  }
  __syncwarp();
}

}  // namespace gatefuse::cuda
