// The norm and the gate after delta_scan.comp, in place. A team of eight lanes takes one head of one token.
#version 450
#extension GL_KHR_shader_subgroup_shuffle : require
#include "delta_terms.glsl"

#include "teams.glsl"

layout(constant_id = 2) const uint lane_quads = 4;

const uint lanes = 8;

void main() {
  const uint index = group_index() * (threads / lanes) + lane_index() / lanes;
  const uint token = min(index / arguments.heads, arguments.stretches.tokens - 1);
  const uint head = index % arguments.heads;
  const bool exists = index / arguments.heads == token;
  vec4 results[lane_quads];
  float squares = 0;
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) {
    results[i] = exists ? load_quad(arguments.result, row_of(arguments.result, token, head), i * lanes + lane_index() % lanes) : vec4(0);
    precise vec4 actual = results[i] / headroom;
    squares += dot(actual, actual);
  }
  squares = team_sum(squares, 1, lanes);
  if (!exists) return;
  [[unroll]] for (uint i = 0; i < lane_quads; ++i) store_gated(token, head, i * lanes + lane_index() % lanes, results[i], squares);
}
