// The fused delta rule of a prompt, without the norm. A sequence cannot be cut, so its state is spread as widely
// as it can be: a workgroup has 32 columns of a head, and a team of eight lanes shares the rows of two. The same
// teams each bring in one token of the next batch while this one is worked on. The results keep their headroom.
#version 450
#extension GL_KHR_shader_subgroup_shuffle : require
#include "delta_terms.glsl"

#include "teams.glsl"

layout(constant_id = 2) const uint lane_quads = 4;  // of a key

const uint lanes = 8;
const uint batch = 16;  // as many as there are teams
const uint quads = lanes * lane_quads;
const uint columns = 2 * batch;

shared vec4 keys[batch * quads];
shared vec4 queries[batch * quads];
shared vec2 gates[batch];
shared float values[batch * columns];
// All lanes store, which takes no branch. The first two of a team are read.
const uint result_pitch = columns + 8;
shared float results[batch * lanes / 2 * result_pitch];

uint team;
uint lane;
uint head;
uint first_column;
vec4 state[2][lane_quads];

vec4 loaded_key[lane_quads];
vec4 loaded_query[lane_quads];
vec4 loaded_values;
vec2 loaded_gates;

vec4 quad_at(View view, uint token, uint own_head, uint quad) { return uintBitsToFloat(InputQuads(row_of(view, token, own_head)).at[quad]); }

void load_token(uint token, uint key_head) {
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) {
    loaded_key[i] = quad_at(arguments.k, token, key_head, i * lanes + lane);
    loaded_query[i] = quad_at(arguments.q, token, key_head, i * lanes + lane);
  }
  loaded_values = quad_at(arguments.v, token, head, first_column / 4 + lane);
  loaded_gates = vec2(scalar(arguments.decay, token, head), scalar(arguments.strength, token, head));
}

// A token past the end leaves the state as it is.
void stage_token(bool exists) {
  vec2 squares = vec2(0);
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) squares += vec2(dot(loaded_key[i], loaded_key[i]), dot(loaded_query[i], loaded_query[i]));
  const float key_factor = inversesqrt(team_sum(squares.x, 1, lanes) + arguments.eps);
  const float query_factor = inversesqrt((team_sum(squares.y, 1, lanes) + arguments.eps) * (4 * quads));
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) {
    keys[team * quads + i * lanes + lane] = loaded_key[i] * key_factor;
    queries[team * quads + i * lanes + lane] = loaded_query[i] * query_factor;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) values[team * columns + 4 * lane + i] = loaded_values[i];
  const vec2 own_gates = gates_of(head, loaded_gates.x, loaded_gates.y);
  if (lane == 0) gates[team] = exists ? own_gates : vec2(1, 0);
}

void apply_token(uint token) {
  const float kept = gates[token].x;
  float outputs[2];
  [[unroll]] for (uint column = 0; column < 2; ++column) {
    vec4 sums = vec4(0);
    [[unroll]] for (uint i = 0; i < lane_quads; ++i) sums = fma(state[column][i], keys[token * quads + i * lanes + lane], sums);
    const float missing = values[token * columns + 2 * team + column] - kept * (team_sum(sum_of(sums), 1, lanes) / headroom);
    const float correction = gates[token].y * missing;
    sums = vec4(0);
    [[unroll]] for (uint i = 0; i < lane_quads; ++i) {
      state[column][i] = fma(keys[token * quads + i * lanes + lane], vec4(correction), kept * state[column][i]);
      sums = fma(state[column][i], queries[token * quads + i * lanes + lane], sums);
    }
    outputs[column] = sum_of(sums);
  }
  // Even lanes add up the first column, and odd ones the second.
  const bool odd = lane % 2 != 0;
  const float own = (odd ? outputs[1] : outputs[0]) + subgroupShuffleXor(odd ? outputs[0] : outputs[1], 1);
  const float result = team_sum(own, 2, lanes);
  results[(token * lanes / 2 + lane / 2) * result_pitch + 2 * team + lane % 2] = result;
}

Pairs cells_of(Stretch stretch, uint i, uint j) {
  return Pairs(advance(row_of(arguments.state, stretch.slot, head, 4 * (i * lanes + lane) + j), 4 * first_column));
}

void main() {
  team = lane_index() / lanes;
  lane = lane_index() % lanes;
  first_column = group_index() % arguments.column_blocks * columns;
  head = group_index() / arguments.column_blocks % arguments.heads;
  const Stretch stretch = stretch_of(arguments.stretches, group_index() / arguments.column_blocks / arguments.heads);
  if (stretch.first == stretch.end) return;
  const uint key_head = key_head_of(head);
  load_token(min(stretch.first + team, stretch.end - 1), key_head);
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) state[0][i] = state[1][i] = vec4(0);
  if (stretch.has_state && !stretch.fresh) {
    [[unroll]] for (uint i = 0; i < 4 * lane_quads; ++i) {
      const vec2 cells = headroom * uintBitsToFloat(cells_of(stretch, i / 4, i % 4).at[team]);
      state[0][i / 4][i % 4] = cells.x;
      state[1][i / 4][i % 4] = cells.y;
    }
  }
  for (uint first = stretch.first; first < stretch.end; first += batch) {
    const bool exists = first + team < stretch.end;
    stage_token(exists);
    barrier();
    load_token(min(first + batch + team, stretch.end - 1), key_head);
    // Four in a row, so that the results of one are added up while the next waits for its sums.
    [[dont_unroll]] for (uint token = 0; token < batch; token += in_software ? 1 : 4) {
      apply_token(token);
      if (in_software) continue;
      apply_token(token + 1);
      apply_token(token + 2);
      apply_token(token + 3);
    }
    barrier();
    const uint place = team * lanes / 2 * result_pitch + 4 * lane;
    const vec4 own = stretch.has_state ? vec4(results[place], results[place + 1], results[place + 2], results[place + 3]) : vec4(0);
    if (exists) store_quad(arguments.result, row_of(arguments.result, first + team, head), first_column / 4 + lane, own);
  }
  if (!stretch.has_state) return;
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) {
    const uvec4 bits[2] = {lowered(state[0][i]), lowered(state[1][i])};
    [[unroll]] for (uint j = 0; j < 4; ++j) cells_of(stretch, i, j).at[team] = uvec2(bits[0][j], bits[1][j]);
  }
}
