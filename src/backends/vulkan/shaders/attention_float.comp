// Attention in f32, for any device. A block has one key for each thread, which scores it against all rows.
// For the values, a thread takes four columns of all rows, and every nth key.
#version 450
#include "attention_items.glsl"

layout(constant_id = 2) const uint tile_rows = 8;
layout(constant_id = 3) const uint most_quads = 64;   // of a query or a value
layout(constant_id = 4) const uint cache_type = 1;  // type_q8_0, type_f16 if it is aligned to 16 bytes, and otherwise type_f32
layout(constant_id = 5) const bool latent = false;

const uint row_quads = tile_rows / 4;
const uint row_threads = threads / tile_rows;

shared vec4 queries[tile_rows * most_quads];
shared vec4 weights[row_quads * threads];  // [four rows, key]
shared Wide value_rows[threads];
shared float row_parts[threads];
shared float peaks[tile_rows];
shared float rescales[tile_rows];
shared int ends[tile_rows];

vec4 load_cached(View view, Wide row, uint quad) {
  if (cache_type == type_q8_0) return load_block_quad(block_in(row, quad / block_quads), quad % block_quads);
  return cache_type == type_f16 ? unpack_halves(Pairs(row).at[quad]) : load_quad(view, row, quad);
}

void add_products(uint quad, vec4 k, inout float scores[tile_rows]) {
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
    const vec4 q = queries[quad * tile_rows + row];
    [[unroll]] for (uint i = 0; i < 4; ++i) scores[row] = fma(q[i], k[i], scores[row]);
  }
}

// `first_quad` is the place of the row's partners among the queries.
void add_row(View view, Wide source, uint first_quad, inout float scores[tile_rows]) {
  if (cache_type == type_q8_0) {
    for (uint first = 0; first < view.columns / 4; first += block_quads) {
      // Unrolled, the quads share their loads.
      const Wide block = block_in(source, first / block_quads);
      [[unroll]] for (uint i = 0; i < block_quads + hidden_zero; ++i) add_products(first_quad + first + i, load_block_quad(block, i), scores);
    }
  } else {
    for (uint quad = 0; quad < quads_of(view); ++quad) add_products(first_quad + quad, load_cached(view, source, quad), scores);
  }
}

void share_queries(Item item, View view, uint first_quad) {
  const uint quads = quads_of(view);
  for (uint index = thread_index(); index < tile_rows * quads; index += threads) {
    const uint row = index / quads;
    queries[(first_quad + index % quads) * tile_rows + row] = arguments.query_sign * load_quad(view, head_row(view, item, row), index % quads);
  }
}

// Also tells the other threads where the key's value lies.
void score_key(Item item, uint key, out float scores[tile_rows]) {
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) scores[row] = 0;
  const uint seen = nearest_seen(item, key);
  const uint page = page_of(item, seen);
  const Wide value = key_row(arguments.v, item, page, seen);
  value_rows[thread_index()] = value;
  add_row(arguments.k, key_row(arguments.k, item, page, seen), 0, scores);
  if (latent) add_row(arguments.v, value, quads_of(arguments.k), scores);
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
    if (uint(ends[row] - 1 - int(key)) >= arguments.window) scores[row] = hidden_score;
  }
}

void share(float values[tile_rows]) {
  [[unroll]] for (uint i = 0; i < row_quads; ++i) {
    weights[i * threads + thread_index()] = vec4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]);
  }
  barrier();
}

// The maximum or the sum of each row of what was shared, for the first tile_rows threads.
float reduce_rows(bool maximum) {
  const uint row = thread_index() % tile_rows;
  float result = maximum ? hidden_score : 0;
  for (uint key = thread_index() / tile_rows; key < threads; key += row_threads) {
    const float value = weights[row / 4 * threads + key][row % 4];
    result = maximum ? max(result, value) : result + value;
  }
  row_parts[thread_index()] = result;
  barrier();
  for (uint i = 1; thread_index() < tile_rows && i < row_threads; ++i) {
    const float value = row_parts[i * tile_rows + row];
    result = maximum ? max(result, value) : result + value;
  }
  return result;
}

void main() {
  const Item item = find_item(group_index() / arguments.splits);
  if (is_idle(item)) return;
  share_queries(item, arguments.q, 0);
  if (latent) share_queries(item, arguments.latent_q, quads_of(arguments.q));
  if (thread_index() < tile_rows) {
    peaks[thread_index()] = no_peak;
    ends[thread_index()] = end_of(item, thread_index());
  }
  barrier();

  const uint quads = quads_of(arguments.v);
  const uint quad = thread_index() % quads;
  const uint parts = threads / quads;
  const uint part = thread_index() / quads;
  vec4 sums[tile_rows];
  float totals[tile_rows];
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
    sums[row] = vec4(0);
    totals[row] = 0;
  }
  const uvec2 blocks = blocks_of(item, group_index() % arguments.splits, threads);
  for (uint block = blocks.x; block < blocks.y; block += arguments.splits) {
    float scores[tile_rows];
    score_key(item, block * threads + thread_index(), scores);
    share(scores);
    const float largest = reduce_rows(true);
    if (thread_index() < tile_rows) {
      const float peak = max(peaks[thread_index()], largest);
      rescales[thread_index()] = exp2((peaks[thread_index()] - peak) * arguments.scale);
      peaks[thread_index()] = peak;
    }
    barrier();
    [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
      scores[row] = exp2((scores[row] - peaks[row]) * arguments.scale);
      totals[row] = fma(totals[row], rescales[row], scores[row]);
      sums[row] *= rescales[row];
    }
    share(scores);
    const uint keys = part < parts ? min(threads, ends[tile_rows - 1] - block * threads) : 0;
    for (uint key = part; key < keys; key += parts) {
      const vec4 v = load_cached(arguments.v, value_rows[key], quad);
      [[unroll]] for (uint i = 0; i < row_quads; ++i) {
        const vec4 four = weights[i * threads + key];
        [[unroll]] for (uint j = 0; j < 4; ++j) sums[4 * i + j] = fma(vec4(four[j]), v, sums[4 * i + j]);
      }
    }
    barrier();
  }

  share(totals);
  const float total = reduce_rows(false);
  if (thread_index() < tile_rows) rescales[thread_index()] = total;
  // The parts add up their sums in turn, where the queries were.
  for (uint turn = 0; turn < parts; ++turn) {
    if (part == turn) {
      [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
        queries[row * quads + quad] = turn == 0 ? sums[row] : queries[row * quads + quad] + sums[row];
      }
    }
    barrier();
  }
  for (uint index = thread_index(); index < item.rows * quads; index += threads) {
    const uint row = index / quads;
    finish(item, row, index % quads, queries[index], vec2(peaks[row], rescales[row]));
  }
}
