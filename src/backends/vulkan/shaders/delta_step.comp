// The fused delta rule of a decoding step. A workgroup has a head's state in registers, and each thread four
// columns of a few rows, so that all of it is asked for at once. The result follows from the sums over the state
// as it was, which leaves one round of adding up.
#version 450
#include "delta_terms.glsl"

layout(constant_id = 2) const uint quads = 32;  // of a value
layout(constant_id = 3) const uint thread_rows = 16;
layout(constant_id = 5) const bool stores_each = false;  // the state after each token

const uint parts = threads / quads;

shared vec4 key_sums[threads];
shared vec4 query_sums[threads];
shared vec4 products[parts];  // k k, q q and k q
shared float squares[quads];

void main() {
  const uint head = group_index() % arguments.heads;
  const Stretch stretch = stretch_of(arguments.stretches, group_index() / arguments.heads);
  if (stretch.first == stretch.end) return;
  const uint key_head = key_head_of(head);
  const uint quad = thread_index() % quads;
  const uint part = thread_index() / quads;
  vec4 state[thread_rows];
  [[unroll]] for (uint i = 0; i < thread_rows; ++i) state[i] = vec4(0);
  if (stretch.has_state && !stretch.fresh) {
    const Wide cells = row_of(arguments.state, stretch.slot, head, part * thread_rows);
    [[unroll]] for (uint i = 0; i < thread_rows; ++i) state[i] = uintBitsToFloat(Quads(advance(cells, arguments.state.stride2, i)).at[quad]);
  }
  [[dont_unroll]] for (uint token = stretch.first; token < stretch.end; ++token) {
    vec4 keys[thread_rows / 4];
    vec4 queries[thread_rows / 4];
    [[unroll]] for (uint i = 0; i < thread_rows / 4; ++i) {
      keys[i] = uintBitsToFloat(InputQuads(row_of(arguments.k, token, key_head)).at[part * thread_rows / 4 + i]);
      queries[i] = uintBitsToFloat(InputQuads(row_of(arguments.q, token, key_head)).at[part * thread_rows / 4 + i]);
    }
    const vec4 values = uintBitsToFloat(InputQuads(row_of(arguments.v, token, head)).at[quad]);
    const vec2 gates = gates_of(head, scalar(arguments.decay, token, head), scalar(arguments.strength, token, head));
    const float kept = gates.x * (token == stretch.first ? headroom : 1);
    vec4 key_sum = vec4(0);
    vec4 query_sum = vec4(0);
    [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
      state[i] *= kept;
      key_sum = fma(state[i], vec4(keys[i / 4][i % 4]), key_sum);
      query_sum = fma(state[i], vec4(queries[i / 4][i % 4]), query_sum);
    }
    vec4 product = vec4(0);
    [[unroll]] for (uint i = 0; i < thread_rows / 4; ++i) {
      product.xyz += vec3(dot(keys[i], keys[i]), dot(queries[i], queries[i]), dot(keys[i], queries[i]));
    }
    key_sums[thread_index()] = key_sum;
    query_sums[thread_index()] = query_sum;
    if (quad == 0) products[part] = product;
    barrier();

    key_sum = query_sum = product = vec4(0);
    [[unroll]] for (uint i = 0; i < parts + hidden_zero; ++i) {
      key_sum += key_sums[i * quads + quad];
      query_sum += query_sums[i * quads + quad];
      product += products[i];
    }
    const float key_factor = inversesqrt(product.x + arguments.eps);
    const float query_factor = inversesqrt((product.y + arguments.eps) * (parts * thread_rows));
    const vec4 correction = gates.y * key_factor * (values - key_factor * (key_sum / headroom));
    const vec4 results = stretch.has_state ? query_factor * query_sum + query_factor * product.z * correction : vec4(0);
    precise vec4 actual = results / headroom;
    if (part == 0) squares[quad] = dot(actual, actual);
    barrier();

    [[unroll]] for (uint i = 0; i < thread_rows; ++i) state[i] = fma(correction, vec4(keys[i / 4][i % 4]), state[i]);
    if (stretch.has_state && (stores_each || token + 1 == stretch.end)) {
      const uint slot = stores_each ? slot_after(arguments.stretches, stretch, token) : stretch.slot;
      const Wide cells = row_of(arguments.state, slot, head, part * thread_rows);
      [[unroll]] for (uint i = 0; i < thread_rows; ++i) Quads(advance(cells, arguments.state.stride2, i)).at[quad] = lowered(state[i]);
    }
    if (part == 0) {
      float sum = 0;
      [[unroll]] for (uint i = 0; i < quads + hidden_zero; ++i) sum += squares[i];
      store_gated(token, head, quad, results, sum);
    }
  }
}
