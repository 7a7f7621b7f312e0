// The direct kernel for so many tokens that it pays to decode the weights once, which wide_weights.comp does. A thread
// loads its elements as they lie, and the registers that decoding would take hold twice the sums. The sums have the
// direct kernel's bits.
#version 450
#include "matrix_extensions.glsl"
#include "tile_start.glsl"

#include "lane_runs.glsl"
#include "matrices.glsl"

layout(constant_id = 6) const uint tile_rows = 256;

const uint strips = tile_rows * row_lanes / threads;
const uint tile_lanes = tile_rows * row_lanes;
const uint stage_words = 4;

#include "strip_frame.glsl"

// Or NVIDIA's compiler moves the loads past the barrier, to just before their use.
layout(buffer_reference, std430, buffer_reference_align = 16) volatile buffer EarlyQuads { uvec4 at[]; };

Wide weight_source;
uvec4 loaded_weights[2][strips];  // two words each

vec4 unscale(vec4 values, uint row) { return values; }

// Neighbouring workgroups go down a band of tokens first, so that those which run together share most of what they read.
uint in_bands(uint group) {
  const uint band_tiles = 16;
  const uint first = group / (band_tiles * arguments.row_blocks) * band_tiles;
  const uint height = min(band_tiles, divide_up(arguments.slots.tokens, tile_tokens) - first);
  const uint within = group - first * arguments.row_blocks;
  return (first + within % height) * arguments.row_blocks + within / height;
}

void load_weights(uint stage, uint second) {
  InputQuads entries = InputQuads(advance(weight_source, (2 * stage + second) * tile_lanes * 16));
  [[unroll]] for (uint j = 0; j < strips; ++j) loaded_weights[second][j] = entries.at[j * matrix_n * row_lanes];
}

void load_tokens(uint stage) {
  const uint quad = token_quad(stage * stage_words / step_words, stage * stage_words % step_words);
  [[unroll]] for (uint i = 0; i < token_loads; ++i) loaded_tokens[i] = EarlyQuads(token_sources[i]).at[quad];
}

// Shares this stage's tokens, and asks for those of the next.
void begin_stage(uint stage, uint next_stage) {
  share_tokens(stage);
  load_tokens(next_stage);
  barrier();
}

void multiply_matrices(uint stage, uint word) {
  RightMatrix weights[strips];
  [[unroll]] for (uint j = 0; j < strips; ++j) {
    const uvec4 pairs = loaded_weights[word / 2][j];
    weights[j] = matrix_of(word % 2 == 0 ? pairs : pairs.zwxy);
  }
  add_products(weights, first_entry_of(stage) + word * row_lanes / 2);
}

// Written out, since NVIDIA's compiler would not unroll it.
void multiply_stage(uint stage, uint next_stage) {
  begin_stage(stage, next_stage);
  multiply_matrices(stage, 0);
  if (matrix_words == 1) multiply_matrices(stage, 1);
  load_weights(next_stage, 0);
  multiply_matrices(stage, 2);
  if (matrix_words == 1) multiply_matrices(stage, 3);
  load_weights(next_stage, 1);
}

void main() {
  Tile tile = find_tile(in_bands(group_index()));
  const uint stages = divide_up(arguments.first.columns, step_values) * step_words / stage_words;
  const uint lane = own_row(0) * row_lanes + gl_SubgroupInvocationID;
  weight_source = advance(arguments.decoded, (tile.row_block * stages * 2 * tile_lanes + lane) * 16);
  tile.row_block += arguments.first_row_block;
  find_token_sources();
  clear_sums();
  load_tokens(0);
  load_weights(0, 0);
  load_weights(0, 1);
  [[dont_unroll]] for (uint stage = 0; stage < stages; ++stage) multiply_stage(stage, min(stage + 1, stages - 1));
  barrier();
  finish_tile(tile);
}
