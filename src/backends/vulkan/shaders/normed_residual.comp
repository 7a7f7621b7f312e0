// The fused form of residual_norm. A workgroup takes one token, and holds its rows in registers.
#version 450
#define ARGUMENTS NormedResidualArguments
#include "common.glsl"
#include "values.glsl"

#include "reduce.glsl"

layout(constant_id = 2) const uint thread_quads = 2;

uint quad_at(uint i) { return thread_index() + i * threads; }

vec4 own_quad(View view, uint row, uint i) {
  return given(view) && quad_at(i) * 4 < view.columns ? load_quad(view, row_of(view, row), quad_at(i)) : vec4(0);
}

float inverse_rms(float squares) {
  return inversesqrt(reduce(vec2(squares, 0)).x / arguments.x.columns + arguments.eps);
}

void main() {
  const uint token = group_index();
  vec4 x[thread_quads], branch[thread_quads], second[thread_quads];
  vec2 squares = vec2(0);
  for (uint i = 0; i < thread_quads; ++i) {
    const vec4 y = own_quad(arguments.y, token, i);
    const vec4 other = own_quad(arguments.other, token, i);
    x[i] = own_quad(arguments.x, token, i);
    branch[i] = y * own_quad(arguments.y_weight, 0, i);
    second[i] = other * own_quad(arguments.other_weight, 0, i);
    squares += vec2(dot(y, y), dot(other, other));
  }
  const float x_scale = load_quad_or(1, arguments.x_scale, 0, 0).x;
  float factor = inverse_rms(squares.x);
  if (given(arguments.other)) {
    const float second_factor = inverse_rms(squares.y);
    float sum_squares = 0;
    for (uint i = 0; i < thread_quads; ++i) {
      const vec4 sum = branch[i] * factor + second[i] * second_factor;
      sum_squares += dot(sum, sum);
      branch[i] = sum * own_quad(arguments.sum_weight, 0, i);
    }
    factor = inverse_rms(sum_squares);
  }
  for (uint i = 0; i < thread_quads; ++i) {
    if (quad_at(i) * 4 >= arguments.x.columns) break;
    const vec4 values = (x[i] + branch[i] * (factor * arguments.y_scale)) * x_scale;
    store_quad(arguments.x, row_of(arguments.x, token), quad_at(i), values);
  }
}
