// Which expert a slot has, and how a token's slots become its result.

// slots.experts for an empty slot.
uint expert_of(Slots slots, uint token, uint choice) {
  if (!given(slots.ids)) return 0;
  return min(load_index(slots.ids, row_of(slots.ids, token), choice) - slots.first_expert, slots.experts);
}

float weight_of(Combination combination, uint token, uint choice) {
  return load_value(combination.weights, row_of(combination.weights, token), choice);
}

// `sum` is the weighted sum of the slots.
vec4 complete(Combination combination, uint token, uint quad, vec4 sum) {
  float gate = 1;
  if (given(combination.shared_gate)) {
    gate = logistic(vec4(load_value(combination.shared_gate, row_of(combination.shared_gate, token), 0))).x;
  }
  sum += gate * load_quad_or(0, combination.shared_rows, token, quad);
  return load_quad_or(0, combination.residual, token, quad) + combination.scale * sum;
}
