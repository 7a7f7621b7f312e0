// Adds up each token's slots, in order, and with weights if there are any. A thread takes four columns.
#version 450
#define ARGUMENTS CombineArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "slots.glsl"

const uint batch = plain_call ? 8 : 1;  // loads in flight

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
      const bool weighted = given(arguments.combination.weights);
      weights[thread_index()] = weighted ? weight_of(arguments.combination, token, first + thread_index()) : 1;
      filled[thread_index()] = expert_of(arguments.slots, token, first + thread_index()) < arguments.slots.experts;
    }
    barrier();
    for (uint start = 0; inside && start < count; start += batch) {
      vec4 values[batch];
      [[unroll]] for (uint i = 0; i < batch; ++i) {
        values[i] = load_quad(arguments.rows, row_of(arguments.rows, token, first + min(start + i, count - 1)), quad);
      }
      [[unroll]] for (uint i = 0; i < batch; ++i) {
        if (start + i < count && filled[start + i]) sum += weights[start + i] * values[i];
      }
    }
    barrier();
  }
  if (inside) store_quad(arguments.result, row_of(arguments.result, token), quad, complete(arguments.combination, token, quad, sum));
}
