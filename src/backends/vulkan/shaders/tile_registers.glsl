// What the main loops without matrix units share: a thread sums four neighbouring rows for every nth token.

const uint tile_rows = 64;
const uint pass_tokens = tile_tokens;
#include "tile_layout.glsl"

const uint row_threads = tile_rows / 4;
const uint token_threads = threads / row_threads;
const uint thread_tokens = tile_tokens / token_threads;
vec4 sums[thread_tokens];

// Rows are dealt out so that neighbouring threads read neighbouring entries.
uint row_entry(uint row) { return (row % 4 * row_threads + row / 4) * pitch; }
uint own_row_entry(uint i) { return (i * row_threads + thread_index() % row_threads) * pitch; }
uint own_token(uint i) { return i * token_threads + thread_index() / row_threads; }

void clear_sums() {
  [[unroll]] for (uint i = 0; i < thread_tokens; ++i) sums[i] = vec4(0);
}

void spill_sums(uint pass) {
  [[unroll]] for (uint i = 0; i < thread_tokens; ++i) {
    scratch[own_token(i) * sum_pitch + thread_index() % row_threads] = floatBitsToUint(sums[i]);
  }
}

void begin_first_try() {}
bool needs_second_try() { return false; }
vec4 unscale(vec4 values, uint row) { return values; }
