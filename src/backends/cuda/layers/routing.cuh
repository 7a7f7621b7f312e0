// The choice of experts, which every block makes for itself.
#pragma once

#include "backends/cuda/layers/worker.cuh"
#include "backends/cuda/moe/select_among_few.cuh"

namespace gatefuse::cuda::layers {

// By one warp, for a routing that ranks by logits: the ids alone, unless two logits are close. A key's last
// byte is its expert. Subtracting the last key that was taken makes the next one the largest.
__device__ __forceinline__ bool find_ids(const Choice& choice, const float4 (&logits)[few_experts / 128],
                                         Choices& chosen) {
  constexpr int owned = few_experts / 32;
  const int lane = threadIdx.x % 32;
  const int top_k = choice.top_k;
  uint32_t keys[owned];
#pragma unroll
  for (int i = 0; i < owned; ++i) {
    const int expert = 4 * (lane + i / 4 * 32) + i % 4;
    const float4& four = logits[i / 4];
    const float logit = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
    keys[i] = (expert < choice.experts ? rank_key(logit) & ~0xFFU : 0) | expert;
  }
  uint32_t taken = 0;
  uint32_t ranked = 0;  // of the lane's rank
#pragma unroll 1
  for (int rank = 0; rank <= top_k; ++rank) {
    uint32_t best[2] = {};
#pragma unroll
    for (int i = 0; i < owned; ++i) best[i % 2] = max(best[i % 2], keys[i] - taken);
    taken += __reduce_max_sync(all_lanes, max(best[0], best[1]));
    ranked = lane == rank ? taken : ranked;
  }
  // The bounds are rank_logits' own, for the least that this logit can be and the most that the others can.
  const float least = from_rank_key(ranked & ~0xFFU);
  const float most = from_rank_key(ranked | 0xFFU);
  const float following = __shfl_down_sync(all_lanes, most, 1);
  const float largest = __shfl_sync(all_lanes, most, 0);
  const bool is_clear = following < least - 2e-6F && least > largest - 70 && least > -6e4F;
  if (lane < top_k) chosen.ids[lane] = static_cast<int>(ranked & 0xFF);
  return __all_sync(all_lanes, is_clear || lane >= top_k);
}

// By one warp, after `find_ids`, if the weights are normalized.
__device__ __forceinline__ void weigh_ids(const Choice& choice, Memory& memory) {
  const int lane = threadIdx.x % 32;
  const float logit = lane < choice.top_k ? memory.logits[memory.chosen.ids[lane]] : -INFINITY;
  const float score = expf(logit - __shfl_sync(all_lanes, logit, 0));
  memory.chosen.weights[lane] = score * __fdividef(choice.scale, warp_sum(score));
}

// By one warp. The copiers need only the ids, and get them first.
__device__ __forceinline__ void choose_experts(const Worker& worker, const Choice& choice) {
  constexpr int quads = few_experts / 128;
  const int lane = threadIdx.x % 32;
  Memory& memory = worker.memory;
  const bool ranks_by_logits =
      choice.score == Score::softmax && choice.selection_bias == nullptr && choice.top_k < 32;
  float4 logits[quads];
#pragma unroll
  for (int i = 0; i < quads; ++i)
    logits[i] = 4 * (lane + 32 * i) < choice.experts ? missing_four() : float4{};
  collect(logits, [&](int i) { return worker.mail(choice.logits) + 4 * (lane + 32 * i); });
#pragma unroll
  for (int i = 0; i < quads; ++i) reinterpret_cast<float4*>(memory.logits)[lane + 32 * i] = logits[i];
  __syncwarp();
  if (ranks_by_logits && choice.normalize && find_ids(choice, logits, memory.chosen)) {
    announce_choices();
    return weigh_ids(choice, memory);
  }
  const RoutingArguments routing{
      .logits = {.columns = choice.experts},
      .selection_bias = {.data = reinterpret_cast<char*>(const_cast<float*>(choice.selection_bias))},
      .top_k = choice.top_k,
      .normalize = choice.normalize,
      .score = choice.score,
      .scale = choice.scale,
      .ranks_by_logits = ranks_by_logits};
  __syncwarp();
  select_among_few(
      routing, true, memory.scores, memory.chosen, [&](int expert) { return memory.logits[expert]; },
      [] { return 1.0F; });
  announce_choices();
}

// By one warp.
__device__ __forceinline__ void weigh_shared_expert(const Worker& worker, const Choice& choice) {
  if (threadIdx.x % 32 == 0) {
    worker.memory.shared_weight = choice.shared_logit != absent
                                      ? logistic(collect_one(missing(), worker.mail(choice.shared_logit)))
                                      : 1;
  }
  __syncwarp();
}

}  // namespace gatefuse::cuda::layers
