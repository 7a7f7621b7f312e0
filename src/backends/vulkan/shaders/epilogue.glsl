// What becomes of a matmul's sums: biases, the activation of a gate and an up value, a residual, and the store.
#include "slots.glsl"

bool is_gated() { return given(arguments.second); }

vec4 bias_of(View bias, uint expert, uint quad) { return plain_call ? vec4(0) : load_quad_or(0, bias, expert, quad); }

float scale_of(Wide scales, uint expert) {
  return uintBitsToFloat(word_or(floatBitsToUint(1.0), scales, expert, arguments.result.data));
}

// An empty slot gives zeros, whatever the sums.
void finish_slot(uint token, uint choice, uint expert, uint quad, vec4 first, vec4 second) {
  vec4 values = vec4(0);
  if (expert < arguments.slots.experts) {
    values = first * scale_of(arguments.first_scales, expert) + bias_of(arguments.first_bias, expert, quad);
    if (is_gated()) {
      second *= scale_of(arguments.second_scales, expert);
      values = activate(arguments.gating, values, second + bias_of(arguments.second_bias, expert, quad));
    }
  }
  if (given(arguments.combination.residual)) {
    values = load_quad_or(0, arguments.combination.residual, token, quad) + arguments.combination.scale * values;
  }
  store_quad(arguments.result, row_of(arguments.result, token, choice), quad, values);
}

// `sum` is the weighted sum of the products of all its slots.
void finish_token(uint token, uint quad, vec4 sum) {
  for (uint choice = 0; !plain_call && given(arguments.first_bias) && choice < arguments.slots.top_k; ++choice) {
    const uint expert = expert_of(arguments.slots, token, choice);
    if (expert == arguments.slots.experts) continue;
    sum += weight_of(arguments.combination, token, choice) * load_quad_or(0, arguments.first_bias, expert, quad);
  }
  store_quad(arguments.result, row_of(arguments.result, token), quad, complete(arguments.combination, token, quad, sum));
}
