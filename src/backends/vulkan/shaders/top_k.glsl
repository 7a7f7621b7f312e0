// Routing inside a matmul, which saves a launch. One subgroup holds all keys, and takes the best one out in each
// round. All workgroups of a token run the same code on the same logits, and so agree.
#define routing arguments.route
#include "scores.glsl"

layout(constant_id = 14) const uint lane_experts = 0;  // 0 if the ids are given

const uint lane_entries = lane_experts == 0 ? 1 : lane_experts;
shared uint chosen_experts[lane_experts == 0 ? 1 : 64];
shared float chosen_scores[lane_experts == 0 ? 1 : 64];

uint own_expert(uint i) { return gl_SubgroupInvocationID * lane_entries + i; }

void choose_first(uint token, uint count) {
  const uint experts = routing.logits.columns;
  float scores[lane_entries];
  [[unroll]] for (uint i = 0; i < lane_entries; ++i) {
    scores[i] = load_value(routing.logits, row_of(routing.logits, token), min(own_expert(i), experts - 1));
  }
  float peak = -3.4e38;
  [[unroll]] for (uint i = 0; i < lane_entries; ++i) {
    scores[i] = finite_logit(scores[i] + logit_bias_of(min(own_expert(i), experts - 1)));
    peak = max(peak, scores[i]);
  }
  peak = subgroupMax(peak);
  float total = 0;
  [[unroll]] for (uint i = 0; i < lane_entries; ++i) total += own_expert(i) < experts ? exp(scores[i] - peak) : 0;
  total = subgroupAdd(total);
  uint keys[lane_entries];
  [[unroll]] for (uint i = 0; i < lane_entries; ++i) {
    scores[i] = score_of(scores[i], peak, total);
    const uint key = key_of(scores[i], min(own_expert(i), experts - 1));
    keys[i] = own_expert(i) < experts ? key : 0;
  }
  [[dont_unroll]] for (uint place = 0; place < count; ++place) {
    uint best = 0;
    float score = scores[0];
    uint key = keys[0];
    [[unroll]] for (uint i = 1; i < lane_entries; ++i) {
      best = keys[i] > key ? i : best;
      score = keys[i] > key ? scores[i] : score;
      key = max(key, keys[i]);
    }
    const bool wins = subgroupBallotFindLSB(subgroupBallot(key == subgroupMax(key))) == gl_SubgroupInvocationID;
    [[unroll]] for (uint i = 0; i < lane_entries; ++i) keys[i] = wins && i == best ? 0 : keys[i];
    if (wins) {
      chosen_experts[place] = own_expert(best);
      chosen_scores[place] = score;
    }
  }
}

// One workgroup of each token also `stores` all its ids and weights.
uint choose_expert(uint token, uint choice, bool stores) {
  if (gl_SubgroupID == 0) choose_first(token, stores ? routing.top_k : choice + 1);
  barrier();
  if (stores && thread_index() < routing.top_k) {
    float sum = 0;
    [[dont_unroll]] for (uint i = 0; i < routing.top_k; ++i) sum += chosen_scores[i];
    store_choice(token, thread_index(), chosen_experts[thread_index()], chosen_scores[thread_index()], sum);
  }
  return chosen_experts[choice];
}
