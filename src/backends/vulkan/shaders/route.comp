// Chooses one token's experts in each workgroup. An expert's place is the number of those that beat it, which
// every thread counts for itself, so there are no rounds.
#version 450
#define ARGUMENTS RouteArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "reduce.glsl"
#define routing arguments
#include "scores.glsl"

layout(constant_id = 2) const uint capacity = 256;

// The experts' entries, then the groups'. Each list is padded to whole eights with keys of 0.
shared uint keys[capacity];
shared uint chosen_experts[64];
shared float chosen_scores[64];

float logit_of(uint expert) {
  float logit = logit_bias_of(expert);
  for (uint part = 0; part < arguments.parts; ++part) {
    logit += load_value(arguments.logits, row_of(arguments.logits, group_index(), part), expert);
  }
  return finite_logit(logit);
}

float value_of(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : ~key); }

// It stops counting at `enough`.
uint place_of(uint first, uint count, uint own, uint enough) {
  const uint key = keys[first + own];
  uint place = 0;
  [[dont_unroll]] for (uint start = 0; start < count && place < enough; start += 8) {
    [[unroll]] for (uint i = 0; i < 8; ++i) place += uint(keys[first + start + i] > key - uint(start + i < own));
  }
  return place;
}

void keep_best_groups(uint experts, uint first) {
  const uint members = experts / arguments.groups;
  for (uint group = thread_index(); group < divide_up(arguments.groups, 8) * 8; group += threads) {
    uvec2 best = uvec2(0);
    for (uint i = 0; group < arguments.groups && i < members; ++i) {
      const uint key = keys[group * members + i];
      best = uvec2(max(best.x, key), max(best.y, min(best.x, key)));
    }
    keys[first + group] = group < arguments.groups ? key_of(value_of(best.x) + value_of(best.y)) : 0;
  }
  barrier();
  for (uint group = thread_index(); group < arguments.groups; group += threads) {
    if (place_of(first, arguments.groups, group, arguments.top_groups) < arguments.top_groups) continue;
    for (uint i = 0; i < members; ++i) keys[group * members + i] = 0;
  }
  barrier();
}

void main() {
  const uint experts = arguments.logits.columns;
  const uint padded = divide_up(experts, 8) * 8;
  float peak = -3.4e38;
  float first_logit = 0;
  [[dont_unroll]] for (uint expert = thread_index(); expert < experts; expert += threads) {
    const float logit = logit_of(expert);
    if (expert < threads) first_logit = logit;
    keys[expert] = floatBitsToUint(logit);
    peak = max(peak, logit);
  }
  float total = 0;
  if (arguments.sigmoid == 0) {
    peak = reduce(vec2(0, peak)).y;
    [[dont_unroll]] for (uint expert = thread_index(); expert < experts; expert += threads) total += exp(uintBitsToFloat(keys[expert]) - peak);
    total = reduce(vec2(total, 0)).x;
  }
  [[dont_unroll]] for (uint expert = thread_index(); expert < padded; expert += threads) {
    keys[expert] = expert < experts ? key_of(score_of(uintBitsToFloat(keys[expert]), peak, total), expert) : 0;
  }
  barrier();
  if (!plain_call && arguments.groups > 1) keep_best_groups(experts, padded);

  [[dont_unroll]] for (uint expert = thread_index(); expert < experts; expert += threads) {
    if (keys[expert] == 0) continue;
    const uint place = place_of(0, experts, expert, arguments.top_k);
    if (place >= arguments.top_k) continue;
    chosen_experts[place] = expert;
    chosen_scores[place] = score_of(expert < threads ? first_logit : logit_of(expert), peak, total);
  }
  barrier();
  if (thread_index() >= arguments.top_k) return;
  float sum = 0;
  for (uint i = 0; i < arguments.top_k; ++i) sum += chosen_scores[i];
  store_choice(group_index(), thread_index(), chosen_experts[thread_index()], chosen_scores[thread_index()], sum);
}
