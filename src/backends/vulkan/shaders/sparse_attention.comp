// sparse_attention in f32. An item is some heads of one token that share a key head, and its `splits` workgroups
// take turns at the listed keys. Each thread scores one key against all rows. For the values, a thread takes
// four columns of all rows, and every nth key.
#version 450
#include "sparse_result.glsl"

layout(constant_id = 3) const bool aligned = true;
layout(constant_id = 4) const uint rows = 8;  // a multiple of 4
layout(constant_id = 5) const uint quads = 64;  // of a head
const uint fours = rows / 4;
const uint parts = threads / quads;

shared vec4 queries[quads * rows];
shared vec4 weights[fours * threads];  // [four rows, key]
shared vec4 columns[fours * 16];
shared Wide value_rows[threads];  // not given for a key that is not seen

uint token;
uint kv_head;

// The maximum or the sum of what all threads have.
void reduce_rows(inout vec4 own[fours], bool maximum) {
  [[unroll]] for (uint i = 0; i < fours; ++i) weights[i * threads + thread_index()] = own[i];
  barrier();
  if (thread_index() < fours * 16) {
    const uint first = thread_index() / 16 * threads + thread_index() % 16;
    vec4 result = weights[first];
    for (uint key = 16; key < threads; key += 16) result = maximum ? max(result, weights[first + key]) : result + weights[first + key];
    columns[thread_index()] = result;
  }
  barrier();
  [[unroll]] for (uint i = 0; i < fours; ++i) {
    own[i] = columns[16 * i];
    for (uint column = 1 + hidden_zero; column < 16; ++column) own[i] = maximum ? max(own[i], columns[16 * i + column]) : own[i] + columns[16 * i + column];
  }
}

// Also tells the other threads where the key's value lies. Gives whether the key is seen.
bool score_key(uint index, uint keys, out vec4 scores[fours]) {
  const uint block_tokens = arguments.queries.block_tokens;
  const uint length = length_of(token);
  const uint block = index < keys ? InputWords(row_of(arguments.blocks, token)).at[index / block_tokens] : ~0u;
  const uint position = block * block_tokens + index % block_tokens;
  const bool seen = block <= length / block_tokens && position < length;
  [[unroll]] for (uint i = 0; i < fours; ++i) scores[i] = vec4(seen ? 0 : hidden_score);
  value_rows[thread_index()] = seen ? cached_row(arguments.v, slot_of(token), position, kv_head) : Wide(0);
  if (!seen) return false;
  const Wide key = cached_row(arguments.k, slot_of(token), position, kv_head);
  for (uint quad = hidden_zero; quad < quads; ++quad) {
    const vec4 k = cached_quad(arguments.k, key, quad, aligned);
    [[unroll]] for (uint row = 0; row < rows; ++row) {
      const vec4 q = queries[quad * rows + row];
      scores[row / 4][row % 4] = fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, scores[row / 4][row % 4]))));
    }
  }
  return true;
}

void main() {
  const uint split = group_index() % arguments.splits;
  const uint item = group_index() / arguments.splits;
  const uint first_row = item % arguments.group_tiles * rows;
  kv_head = item / arguments.group_tiles % arguments.kv_heads;
  token = item / arguments.group_tiles / arguments.kv_heads;
  const uint first_head = kv_head * arguments.group + first_row;
  const uint real_rows = min(rows, arguments.group - first_row);
  for (uint index = thread_index(); index < rows * quads; index += threads) {
    const Wide source = row_of(arguments.q, token, first_head + min(index / quads, real_rows - 1));
    queries[index % quads * rows + index / quads] = arguments.query_sign * load_quad(arguments.q, source, index % quads);
  }
  barrier();

  const uint quad = thread_index() % quads;
  const uint part = thread_index() / quads;
  vec4 sums[rows];
  vec4 peaks[fours];
  vec4 totals[fours];
  [[unroll]] for (uint row = 0; row < rows; ++row) sums[row] = vec4(0);
  [[unroll]] for (uint i = 0; i < fours; ++i) {
    peaks[i] = vec4(no_peak);
    totals[i] = vec4(0);
  }
  const uint block_tokens = arguments.queries.block_tokens;
  const uint keys = min(divide_up(length_of(token), block_tokens), arguments.blocks.columns) * block_tokens;
  for (uint first = split * threads; first < keys; first += arguments.splits * threads) {
    vec4 scores[fours];
    const bool seen = score_key(first + thread_index(), keys, scores);
    vec4 largest[fours];
    [[unroll]] for (uint i = 0; i < fours; ++i) largest[i] = max(scores[i], peaks[i]);
    reduce_rows(largest, true);
    [[unroll]] for (uint i = 0; i < fours; ++i) {
      const vec4 rescale = exp2((peaks[i] - largest[i]) * arguments.scale);
      const vec4 weight = seen ? exp2((scores[i] - largest[i]) * arguments.scale) : vec4(0);
      peaks[i] = largest[i];
      totals[i] = fma(totals[i], rescale, weight);
      weights[i * threads + thread_index()] = weight;
      [[unroll]] for (uint j = 0; j < 4; ++j) sums[4 * i + j] *= rescale[j];
    }
    barrier();
    const uint count = part < parts ? min(threads, keys - first) : 0;
    for (uint key = part; key < count; key += parts) {
      if (!given(value_rows[key])) continue;
      const vec4 v = cached_quad(arguments.v, value_rows[key], quad, aligned);
      [[unroll]] for (uint i = 0; i < fours; ++i) {
        const vec4 four = weights[i * threads + key];
        [[unroll]] for (uint j = 0; j < 4; ++j) sums[4 * i + j] = fma(vec4(four[j]), v, sums[4 * i + j]);
      }
    }
    barrier();
  }

  reduce_rows(totals, false);
  // The parts add up their sums in turn, where the queries were.
  for (uint turn = hidden_zero; turn < parts; ++turn) {
    if (part == turn) {
      [[unroll]] for (uint row = 0; row < rows; ++row) {
        queries[row * quads + quad] = turn == 0 ? sums[row] : queries[row * quads + quad] + sums[row];
      }
    }
    barrier();
  }
  for (uint index = thread_index(); index < real_rows * quads; index += threads) {
    const uint row = index / quads;
    const float total = totals[row / 4][row % 4];
    if (arguments.splits == 1) {
      store_result(token, first_head + row, index % quads, queries[index], total);
      continue;
    }
    Quads partial = partial_row(token, first_head + row, split);
    partial.at[index % quads] = floatBitsToUint(queries[index]);
    if (index % quads == 0) partial.at[quads] = floatBitsToUint(vec4(peaks[row / 4][row % 4], total, 0, 0));
  }
}
