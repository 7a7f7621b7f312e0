// The gated activations, numbered as in ops/activation.h.

// No step overflows, and a very negative value gives exactly 0.
vec4 logistic(vec4 x) {
  const vec4 small = exp(-abs(x));
  return mix(vec4(1), small, lessThan(x, vec4(0))) / (1 + small);
}

// The built-in one may overflow, and cancels near 0.
vec4 hyperbolic_tangent(vec4 x) {
  const vec4 square = x * x;
  const vec4 series = x + x * square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315)));
  const vec4 small = exp(-2 * abs(x));
  return mix(sign(x) * (1 - small) / (1 + small), series, lessThan(square, vec4(0.04)));
}

// min() drops a NaN, and NVIDIA's compiler turns a comparison into min().
vec4 at_most(vec4 x, float limit) { return mix(min(x, limit), x, isnan(x)); }

vec4 activate(Gating gating, vec4 gate, vec4 up) {
  if (plain_call) return gate * logistic(gate) * up;
  vec4 logit = gate;
  if (gating.kind == 1) {
    gate = gating.gate_cap * hyperbolic_tangent(gate / gating.gate_cap);
    up = gating.up_cap * hyperbolic_tangent(up / gating.up_cap);
  } else if (gating.kind == 2) {
    gate = at_most(gate, gating.limit);
    logit = gating.alpha * gate;
    up = 1 - at_most(-at_most(up, gating.limit), gating.limit);
  } else if (gating.kind == 3) {
    const vec4 bounded = clamp(gate, -1e4, 1e4);
    logit = 1.5957691216 * (bounded + 0.044715 * bounded * bounded * bounded);
  } else if (gating.kind == 4) {
    gate = vec4(1);
  } else if (gating.kind == 5) {
    return gate * up;
  }
  return gate * logistic(logit) * up;
}
