// Chooses one token's experts in each workgroup. An expert's place is the number of those that beat it, which
// every thread counts for itself, so there are no rounds.
#version 450
#define ARGUMENTS RouteArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "reduce.glsl"

layout(constant_id = 2) const uint capacity = 256;

// The experts' entries, then the groups'. Each list is padded to whole eights with keys of 0.
shared uint keys[capacity];
shared float chosen_scores[64];

float logit_of(uint expert) {
  float logit = given(arguments.logit_bias) ? load_value(arguments.logit_bias, arguments.logit_bias.data, expert) : 0;
  for (uint part = 0; part < arguments.parts; ++part) {
    logit += load_value(arguments.logits, row_of(arguments.logits, group_index(), part), expert);
  }
  const uint bits = floatBitsToUint(logit);
  if ((bits & 0x7F800000u) != 0x7F800000u) return logit;
  return bits == 0x7F800000u ? 65504 : -65504;
}

float score_of(float logit, float peak, float total) {
  return arguments.sigmoid != 0 ? logistic(vec4(logit)).x : exp(logit - peak) / total;
}

// Orders as the numbers do, with NaN as -inf. No key is 0.
uint key_of(float value) {
  uint bits = floatBitsToUint(value);
  if ((bits & 0x7FFFFFFFu) > 0x7F800000u) bits = 0xFF800000u;
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float value_of(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : ~key); }

// It stops counting at `enough`.
uint place_of(uint first, uint count, uint own, uint enough) {
  const uint key = keys[first + own];
  uint place = 0;
  for (uint start = 0; start < count && place < enough; start += 8) {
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
  for (uint expert = thread_index(); expert < experts; expert += threads) {
    const float logit = logit_of(expert);
    if (expert < threads) first_logit = logit;
    keys[expert] = floatBitsToUint(logit);
    peak = max(peak, logit);
  }
  float total = 0;
  if (arguments.sigmoid == 0) {
    peak = reduce(vec2(0, peak)).y;
    for (uint expert = thread_index(); expert < experts; expert += threads) total += exp(uintBitsToFloat(keys[expert]) - peak);
    total = reduce(vec2(total, 0)).x;
  }
  for (uint expert = thread_index(); expert < padded; expert += threads) {
    uint key = 0;
    if (expert < experts) {
      const float bias = given(arguments.bias) ? load_value(arguments.bias, arguments.bias.data, expert) : 0;
      key = key_of(score_of(uintBitsToFloat(keys[expert]), peak, total) + bias);
    }
    keys[expert] = key;
  }
  barrier();
  if (!plain_call && arguments.groups > 1) keep_best_groups(experts, padded);

  for (uint expert = thread_index(); expert < experts; expert += threads) {
    if (keys[expert] == 0) continue;
    const uint place = place_of(0, experts, expert, arguments.top_k);
    if (place >= arguments.top_k) continue;
    Words(row_of(arguments.ids, group_index())).at[place] = expert;
    chosen_scores[place] = score_of(expert < threads ? first_logit : logit_of(expert), peak, total);
  }
  barrier();
  if (thread_index() >= arguments.top_k) return;
  float sum = 0;
  for (uint i = 0; i < arguments.top_k; ++i) sum += chosen_scores[i];
  const float weight = chosen_scores[thread_index()] / (arguments.normalized != 0 ? max(sum, 1.0 / 16384) : 1);
  Words(row_of(arguments.weights, group_index())).at[thread_index()] = floatBitsToUint(weight * arguments.scale);
}
