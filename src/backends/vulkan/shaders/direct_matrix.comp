// The tile kernel for a device of which it is known where the elements of a matrix lie. Each thread decodes
// weights straight into its own elements, so only the tokens pass through shared memory, whose bandwidth is what
// limits the other tile kernel.
//
// A subgroup has `strips` matrices of rows, and all tokens. In a step, each of the lanes that share a row takes
// a pair of runs, which are 16 words of four codes. The tokens' form has their values in the same order.
#version 450
#include "matrix_extensions.glsl"
#include "tile_start.glsl"

#include "half_weights.glsl"
#include "matrices.glsl"

layout(constant_id = 6) const uint strips = 4;
layout(constant_id = 7) const uint row_lanes = 4;
layout(constant_id = 14) const uint stage_words = 4;  // 4 or 8, for which the tokens are in shared memory at a time
layout(constant_id = 20) const uint fetch_lead = 8;   // 4 or 8 words, by which a fetch precedes its use

const uint step_words = 16;
const uint matrix_words = matrix_k / row_lanes / 4;
const uint tile_rows = threads / row_lanes * strips;
const uint token_matrices = tile_tokens / matrix_m;
const uint stage_quads = stage_words * row_lanes / 2;
const uint token_loads = (tile_tokens * stage_quads + threads - 1) / threads;

// Two stages of tokens take turns. Afterwards the same memory holds the sums.
const uint pitch = stage_quads + 1;
const uint stage_entries = tile_tokens * pitch;
const uint pass_tokens = tile_tokens < 32 ? 16 : 32;
const uint sum_pitch = tile_rows / 4 + 2;
const uint sum_entries = pass_tokens * sum_pitch;
shared uvec4 scratch[2 * stage_entries > sum_entries ? 2 * stage_entries : sum_entries];

SumMatrix sums[token_matrices][strips];
Wide weight_sources[strips];
Fetched fetched[strips];
Run runs[strips];
Wide token_sources[token_loads];
uvec4 loaded_tokens[token_loads];

uint own_row(uint strip) { return (gl_SubgroupID * strips + strip) * matrix_n; }

void spill_sums(uint pass) {
  [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
    if (i * matrix_m / pass_tokens != pass) continue;
    [[unroll]] for (uint j = 0; j < strips; ++j) {
      coopMatStore(sums[i][j], scratch, i * matrix_m % pass_tokens * sum_pitch + own_row(j) / 4, sum_pitch, by_rows);
    }
  }
}

vec4 unscale(vec4 values, uint row) { return values; }

#include "tile_frame.glsl"

// A run past the end repeats an earlier one, and meets activations of 0.
uint own_run(uint step, uint second) {
  const uint pair = step * row_lanes + gl_SubgroupInvocationID % row_lanes;
  const uint last = (arguments.first.columns - 1) / run_values;
  return pair_distance != 0 ? run_of_pair(min(pair, last / 2), second) : min(run_of_pair(pair, second), last);
}

void fetch_weights(uint step, uint second) {
  [[unroll]] for (uint j = 0; j < strips; ++j) fetched[j] = fetch_run(weight_sources[j], arguments.row_bytes, own_run(step, second));
}

void unpack_weights(uint step, uint second) {
  [[unroll]] for (uint j = 0; j < strips; ++j) runs[j] = unpack_run(fetched[j], arguments.first.columns, own_run(step, second));
}

// Where a lane has a row to itself, the tokens are in the order of the row.
void load_tokens(uint step, uint word) {
  const uint quad = row_lanes == 1 ? run_of_pair(step, word / 8) * 4 + word % 8 / 2 : (step * step_words + word) * row_lanes / 2;
  [[unroll]] for (uint i = 0; i < token_loads; ++i) loaded_tokens[i] = InputQuads(token_sources[i]).at[quad];
}

uint first_entry_of(uint word) { return word / stage_words % 2 * stage_entries; }

// Shares the tokens from this word on, and asks for the next ones.
void begin_stage(uint step, uint next_step, uint word) {
  [[unroll]] for (uint i = 0; i < token_loads; ++i) {
    const uint place = (i * threads + thread_index()) / stage_quads;
    if ((i + 1) * threads <= tile_tokens * stage_quads || place < tile_tokens) {
      scratch[first_entry_of(word) + place * pitch + thread_index() % stage_quads] = loaded_tokens[i];
    }
  }
  load_tokens(word + stage_words < step_words ? step : next_step, (word + stage_words) % step_words);
  barrier();
}

RightMatrix matrix_of(Run run, uint first_word) {
  RightMatrix weights = RightMatrix(0);
  [[unroll]] for (uint i = 0; i < matrix_words; ++i) {
    const uvec2 halves = plain_halves(run, first_word + i);
    const f16vec4 values = f16vec4(unpackFloat2x16(halves.x), unpackFloat2x16(halves.y));
    [[unroll]] for (uint j = 0; j < 4; ++j) weights[4 * i + j] = values[j];
  }
  return weights;
}

void multiply_matrices(uint word) {
  RightMatrix weights[strips];
  [[unroll]] for (uint j = 0; j < strips; ++j) weights[j] = matrix_of(runs[j], word % 8);
  [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
    LeftMatrix tokens;
    coopMatLoad(tokens, scratch, first_entry_of(word) + i * matrix_m * pitch + word % stage_words * row_lanes / 2, pitch, by_rows);
    [[unroll]] for (uint j = 0; j < strips; ++j) sums[i][j] = coopMatMulAdd(tokens, weights[j], sums[i][j]);
  }
}

// NVIDIA's compiler does not unroll a loop with so long a body, whatever it is told, and the kernel is then five
// times as slow. So a step is written out.
void multiply_four_words(uint first) {
  if (matrix_words == 1) {
    multiply_matrices(first);
    multiply_matrices(first + 1);
    multiply_matrices(first + 2);
    multiply_matrices(first + 3);
  } else {
    for (uint i = 0; i < 4 + hidden_zero; i += matrix_words) multiply_matrices(first + i);
  }
}

void multiply_step(uint step, uint next_step) {
  unpack_weights(step, 0);
  if (pair_distance == 0 && fetch_lead == 8) fetch_weights(step, 1);
  begin_stage(step, next_step, 0);
  multiply_four_words(0);
  if (pair_distance == 0 && fetch_lead == 4) fetch_weights(step, 1);
  if (stage_words == 4) begin_stage(step, next_step, 4);
  multiply_four_words(4);
  unpack_weights(step, 1);
  if (fetch_lead == 8) fetch_weights(next_step, 0);
  begin_stage(step, next_step, 8);
  multiply_four_words(8);
  if (fetch_lead == 4) fetch_weights(next_step, 0);
  if (stage_words == 4) begin_stage(step, next_step, 12);
  multiply_four_words(12);
}

void main() {
  const Tile tile = find_tile();
  if (tile.count == 0) return;
  [[unroll]] for (uint i = 0; i < token_loads; ++i) {
    const uvec2 slot = tile_slots[min((i * threads + thread_index()) / stage_quads, tile_tokens - 1)];
    token_sources[i] = advance(row_of(arguments.x, slot.x, slot.y), thread_index() % stage_quads * 16);
  }
  [[unroll]] for (uint j = 0; j < strips; ++j) {
    weight_sources[j] = weight_row_of(tile, own_row(j) + gl_SubgroupInvocationID / row_lanes);
    [[unroll]] for (uint i = 0; i < token_matrices; ++i) sums[i][j] = SumMatrix(0);
  }
  const uvec2 steps = steps_of(tile, row_lanes * step_words * 4);
  if (steps.x < steps.y) {
    fetch_weights(steps.x, 0);
    load_tokens(steps.x, 0);
    [[dont_unroll]] for (uint step = steps.x; step < steps.y; ++step) multiply_step(step, min(step + 1, steps.y - 1));
  }
  barrier();
  finish_tile(tile);
}
