// gated_delta. A thread keeps one column of a head's state in registers and runs through one sequence, so
// nothing is summed across threads. The workgroup brings tokens into shared memory a batch at a time.
// For the norm and the gate of the fused form, a workgroup has a whole head.
#version 450
#include "delta_terms.glsl"

layout(constant_id = 2) const uint quads = 32;  // of a key
layout(constant_id = 3) const uint batch = 8;
layout(constant_id = 5) const bool stores_each = false;  // the state after each token

const uint row_parts = 8;  // threads that sum the squares of a token's results

shared vec4 heads[2 * batch * quads];  // each token's key, then its query
shared float factors[2 * batch];       // that normalize those
shared vec2 gates[batch];              // the share of the state that is kept, and the strength
shared float values[batch * threads];  // v, and then the results
shared float square_sums[batch * row_parts];

void sum_squares(uint count) {
  if (thread_index() < count * row_parts) {
    float sum = 0;
    for (uint i = thread_index() % row_parts; i < threads; i += row_parts) {
      const float value = values[thread_index() / row_parts * threads + i] / headroom;
      sum = fma(value, value, sum);
    }
    square_sums[thread_index()] = sum;
  }
  barrier();
}

// Stores a quad of the results of the batch that starts at `first`.
void finish(uint first, uint token, uint head, uint quad, vec4 results) {
  if (!normalizes) {
    store_quad(arguments.result, row_of(arguments.result, first + token, head), quad, results);
    return;
  }
  float sum = 0;
  for (uint part = 0; part < row_parts; ++part) sum += square_sums[token * row_parts + part];
  store_gated(first + token, head, quad, results, sum);
}

void stage(uint first, uint count, uint head, uint column) {
  const uint key_head = key_head_of(head);
  for (uint i = thread_index(); i < 2 * count * quads; i += threads) {
    // Older glslc makes invalid code of a ?: between structs in a uniform block.
    View view = arguments.k;
    if (i / quads % 2 != 0) view = arguments.q;
    heads[i] = load_quad(view, row_of(view, first + i / quads / 2, key_head), i % quads);
  }
  for (uint token = 0; token < count; ++token)
    values[token * threads + thread_index()] = load_value(arguments.v, row_of(arguments.v, first + token, head), column);
  if (thread_index() < count) {
    const uint token = first + thread_index();
    gates[thread_index()] = gates_of(head, scalar(arguments.decay, token, head), scalar(arguments.strength, token, head));
  }
  barrier();
  if (thread_index() < 2 * count) {
    vec4 squares = vec4(0);
    for (uint i = 0; i < quads; ++i) {
      const vec4 four = heads[thread_index() * quads + i];
      squares = fma(four, four, squares);
    }
    factors[thread_index()] = inversesqrt((sum_of(squares) + arguments.eps) * (thread_index() % 2 == 0 ? 1 : 4 * quads));
  }
  barrier();
}

void main() {
  const uint first_column = group_index() % arguments.column_blocks * threads;
  const uint head = group_index() / arguments.column_blocks % arguments.heads;
  const Stretch stretch = stretch_of(arguments.stretches, group_index() / arguments.column_blocks / arguments.heads);
  if (stretch.first == stretch.end) return;
  const bool owns_state = stretch.has_state && first_column + thread_index() < arguments.v.columns;
  const uint column = min(first_column + thread_index(), arguments.v.columns - 1);
  Wide cells = advance(row_of(arguments.state, stretch.slot, head), 4 * column);
#define CELL(row) Words(advance(cells, arguments.state.stride2, row)).at[0]
// As a function, it would copy the state out of the registers.
#define STORE_STATE                                                      \
  [[unroll]] for (uint i = hidden_zero; i < quads; ++i) {                \
    const uvec4 bits = lowered(state[i]);                                \
    [[unroll]] for (uint j = 0; j < 4; ++j) CELL(4 * i + j) = bits[j];   \
  }

  vec4 state[quads];
  [[unroll]] for (uint i = hidden_zero; i < quads; ++i) {
    state[i] = vec4(0);
    if (owns_state && !stretch.fresh)
      state[i] = headroom * uintBitsToFloat(uvec4(CELL(4 * i), CELL(4 * i + 1), CELL(4 * i + 2), CELL(4 * i + 3)));
  }
  for (uint first = stretch.first; first < stretch.end; first += batch) {
    const uint count = min(batch, stretch.end - first);
    stage(first, count, head, column);
    [[dont_unroll]] for (uint token = 0; token < count; ++token) {
      const uint key = 2 * token * quads;
      const float key_factor = factors[2 * token];
      const float kept = gates[token].x;
      vec4 sums = vec4(0);
      [[unroll]] for (uint i = 0; i < quads; ++i) sums = fma(state[i], heads[key + i], sums);
      const float missing = values[token * threads + thread_index()] - kept * key_factor * (sum_of(sums) / headroom);
      const float correction = gates[token].y * key_factor * missing;
      sums = vec4(0);
      [[unroll]] for (uint i = 0; i < quads; ++i) {
        state[i] = fma(heads[key + i], vec4(correction), kept * state[i]);
        sums = fma(state[i], heads[key + quads + i], sums);
      }
      values[token * threads + thread_index()] = owns_state ? factors[2 * token + 1] * sum_of(sums) : 0;
      if (stores_each && owns_state) {
        const uint slot = slot_after(arguments.stretches, stretch, first + token);
        cells = advance(row_of(arguments.state, slot, head), 4 * column);
        STORE_STATE
      }
    }
    barrier();
    if (normalizes) sum_squares(count);
    for (uint i = 4 * thread_index(); i < count * threads; i += 4 * threads) {
      if (first_column + i % threads >= arguments.v.columns) continue;
      finish(first, i / threads, head, (first_column + i % threads) / 4,
             vec4(values[i], values[i + 1], values[i + 2], values[i + 3]));
    }
    barrier();
  }
  if (stores_each || !owns_state) return;
  STORE_STATE
}
