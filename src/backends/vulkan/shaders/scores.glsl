// The steps of routing that concern one expert. The including file defines `routing` as its RouteArguments.

// A softmax without biases, for which the code is a fraction of its size.
layout(constant_id = 15) const bool plain_scores = false;

float logit_bias_of(uint expert) {
  return !plain_scores && given(routing.logit_bias) ? load_value(routing.logit_bias, routing.logit_bias.data, expert) : 0;
}

float finite_logit(float logit) {
  const uint bits = floatBitsToUint(logit);
  if ((bits & 0x7F800000u) != 0x7F800000u) return logit;
  return bits == 0x7F800000u ? 65504 : -65504;
}

float score_of(float logit, float peak, float total) {
  return !plain_scores && routing.sigmoid != 0 ? logistic(vec4(logit)).x : exp(logit - peak) / total;
}

// Orders as the numbers do, with NaN as -inf. No key is 0.
uint key_of(float value) {
  uint bits = floatBitsToUint(value);
  if ((bits & 0x7FFFFFFFu) > 0x7F800000u) bits = 0xFF800000u;
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

uint key_of(float score, uint expert) {
  return key_of(score + (!plain_scores && given(routing.bias) ? load_value(routing.bias, routing.bias.data, expert) : 0));
}

void store_choice(uint token, uint place, uint expert, float score, float chosen_total) {
  const float weight = score / (routing.normalized != 0 ? max(chosen_total, 1.0 / 16384) : 1);
  Words(row_of(routing.ids, token)).at[place] = expert;
  Words(row_of(routing.weights, token)).at[place] = floatBitsToUint(weight * routing.scale);
}
