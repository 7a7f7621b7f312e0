// What the shaders of gated_delta share.
#define ARGUMENTS DeltaArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "sequences.glsl"

layout(constant_id = 4) const bool normalizes = false;

// A driver may flush f32 subnormals, which the norm would have enlarged. So the state and the results are kept
// this much larger than they are.
const float headroom = normalizes ? 1099511627776.0 : 1.0;  // 2^40

float scalar(View view, uint token, uint head) { return load_value(view, row_of(view, token), head); }

// log(1 + e^x), by a series in which small powers keep their digits.
float softplus(float x) {
  const float power = exp(-abs(x));
  const float ratio = power / (2 + power);
  float series = 0;
  for (int term = 15; term > 0; term -= 2) series = series * ratio * ratio + 1.0 / term;
  return max(x, 0) + 2 * ratio * series;
}

// headroom * logistic(x)
float raised_logistic(float x) {
  if (!normalizes) return logistic(vec4(x)).x;
  const float root = exp(-abs(x) / 2);
  precise float raised = (x < 0 ? headroom * root * root : headroom) / (1 + root * root);
  return raised;
}

// The bits of x / headroom. A subnormal one is a whole number of 2^-149.
uvec4 lowered(vec4 x) {
  if (!normalizes) return floatBitsToUint(x);
  const vec4 units = abs(x) * uintBitsToFloat((127u + 149 - 40) << 23);
  const uvec4 subnormal = uvec4(roundEven(min(units, 1 << 23))) | (floatBitsToUint(x) & 0x80000000u);
  return mix(floatBitsToUint(x / headroom), subnormal, lessThan(units, vec4(1 << 23)));
}

uint key_head_of(uint head) {
  return arguments.tiled_heads != 0 ? head % arguments.key_heads : head / (arguments.heads / arguments.key_heads);
}

// The share of the state that is kept, and the strength with the headroom.
vec2 gates_of(uint head, float decay, float strength) {
  const float rate = softplus(decay + scalar(arguments.decay_bias, 0, head));
  return vec2(exp(scalar(arguments.decay_scale, 0, head) * rate), raised_logistic(strength));
}

// The results have the headroom, and the sum of their head's squares has not.
void store_gated(uint token, uint head, uint quad, vec4 results, float squares) {
  const vec4 gate = load_quad(arguments.gate, row_of(arguments.gate, token, head), quad);
  const vec4 weight = load_quad(arguments.norm_weight, arguments.norm_weight.data, quad);
  const float inverse_rms = inversesqrt(squares / arguments.v.columns + arguments.eps);
  const vec4 linear = arguments.logistic_gate != 0 ? vec4(1) : gate;
  const uvec4 bits = lowered(results * inverse_rms * weight * linear * logistic(gate));
  const Wide row = row_of(arguments.result, token, head);
  if (plain_call) {
    Quads(row).at[quad] = bits;
  } else {
    store_packed(arguments.result, row, quad, bits);
  }
}
