// activation(gate + gate_bias, up + up_bias) * scale. A thread takes four values.
#version 450
#define ARGUMENTS GatedArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"

void main() {
  const uint row = group_index() / arguments.row_blocks;
  const uint quad = group_index() % arguments.row_blocks * threads + thread_index();
  if (quad * 4 >= arguments.result.columns) return;
  const uint token = row / arguments.inner;
  const uint choice = row % arguments.inner;
  const vec4 gate = load_quad(arguments.gate, row_of(arguments.gate, token, choice), quad);
  const vec4 up = load_quad(arguments.up, row_of(arguments.up, token, choice), quad);
  const vec4 values = activate(arguments.gating, gate + load_quad_or(0, arguments.gate_bias, 0, quad),
                               up + load_quad_or(0, arguments.up_bias, 0, quad));
  store_quad(arguments.result, row_of(arguments.result, token, choice), quad, values * arguments.scale);
}
