// The tile kernel for a device of which it is known where the elements of a matrix lie. Each thread decodes
// weights straight into its own elements, so only the tokens pass through shared memory, whose bandwidth is what
// limits the other tile kernel.
//
// The tokens' form has their values in the order in which the lanes decode.
#version 450
#include "matrix_extensions.glsl"
#include "tile_start.glsl"

#include "half_weights.glsl"
#include "lane_runs.glsl"
#include "matrices.glsl"

layout(constant_id = 6) const uint strips = 4;
layout(constant_id = 14) const uint stage_words = 4;  // 4 or 8, for which the tokens are in shared memory at a time
layout(constant_id = 20) const uint fetch_lead = 8;   // 4 or 8 words, by which a fetch precedes its use

const uint tile_rows = threads / row_lanes * strips;

#include "strip_frame.glsl"

const uint decoded_rows = strips;
uint decoded_row(uint strip) { return own_row(strip) + gl_SubgroupInvocationID / row_lanes; }
#include "row_scaling.glsl"

Wide weight_sources[strips];
Fetched fetched[strips];
Run runs[strips];

uint own_run(uint step, uint second) { return run_of_lane(gl_SubgroupInvocationID, step, second); }

void fetch_weights(uint step, uint second) {
  [[unroll]] for (uint j = 0; j < strips; ++j) fetched[j] = fetch_run(weight_sources[j], arguments.row_bytes, own_run(step, second));
}

void unpack_weights(uint step, uint second) {
  [[unroll]] for (uint j = 0; j < strips; ++j) {
    runs[j] = unpack_run(fetched[j], arguments.first.columns, own_run(step, second));
    scale_run(runs[j], j);
  }
}

void load_tokens(uint step, uint word) {
  const uint quad = token_quad(step, word);
  [[unroll]] for (uint i = 0; i < token_loads; ++i) loaded_tokens[i] = InputQuads(token_sources[i]).at[quad];
}

// Shares the tokens from this word on, and asks for the next ones.
void begin_stage(uint step, uint next_step, uint word) {
  share_tokens(word / stage_words);
  load_tokens(word + stage_words < step_words ? step : next_step, (word + stage_words) % step_words);
  barrier();
}

void multiply_matrices(uint word) {
  RightMatrix weights[strips];
  [[unroll]] for (uint j = 0; j < strips; ++j) {
    weights[j] = matrix_of(uvec4(plain_halves(runs[j], word % 8), matrix_words == 1 ? uvec2(0) : plain_halves(runs[j], word % 8 + 1)));
  }
  add_products(weights, first_entry_of(word / stage_words) + word % stage_words * row_lanes / 2);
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
  begin_first_try();
  const Tile tile = find_tile(group_index());
  if (tile.count == 0) return;
  find_token_sources();
  [[unroll]] for (uint j = 0; j < strips; ++j) weight_sources[j] = weight_row_of(tile, decoded_row(j));
  const uvec2 steps = steps_of(tile, step_values);
  do {
    clear_sums();
    if (steps.x < steps.y) {
      fetch_weights(steps.x, 0);
      load_tokens(steps.x, 0);
      [[dont_unroll]] for (uint step = steps.x; step < steps.y; ++step) multiply_step(step, min(step + 1, steps.y - 1));
    }
    barrier();
  } while (needs_second_try());
  finish_tile(tile);
}
