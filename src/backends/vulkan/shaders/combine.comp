// Adds up each token's slots, in order. A thread takes four columns.
#version 450
#define ARGUMENTS CombineArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "slots.glsl"

shared float weights[threads];
shared bool filled[threads];

void main() {
  const uint token = group_index() / arguments.row_blocks;
  const uint quad = group_index() % arguments.row_blocks * threads + thread_index();
  const bool inside = quad * 4 < arguments.result.columns;
  vec4 sum = vec4(0);
  for (uint first = 0; first < arguments.slots.top_k; first += threads) {
    const uint count = min(threads, arguments.slots.top_k - first);
    if (thread_index() < count) {
      weights[thread_index()] = weight_of(arguments.combination, token, first + thread_index());
      filled[thread_index()] = expert_of(arguments.slots, token, first + thread_index()) < arguments.slots.experts;
    }
    barrier();
    for (uint i = 0; inside && i < count; ++i) {
      if (filled[i]) sum += weights[i] * load_quad(arguments.rows, row_of(arguments.rows, token, first + i), quad);
    }
    barrier();
  }
  if (inside) store_quad(arguments.result, row_of(arguments.result, token), quad, complete(arguments.combination, token, quad, sum));
}
