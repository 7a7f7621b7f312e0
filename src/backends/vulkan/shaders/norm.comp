// residual_norm, with a workgroup for each token. The second pass needs x before it is rounded, so the first
// one writes nothing, and keeps what fits in shared memory.
#version 450
#define ARGUMENTS NormArguments
#include "common.glsl"
#include "values.glsl"

#include "reduce.glsl"

layout(constant_id = 2) const uint kept_quads = 512;
shared vec4 kept[kept_quads];
layout(constant_id = 3) const bool centered = false;

uint table_row = 0;

vec4 table_quad(float absent, View table, uint quad) {
  if (given(table) && table_row >= arguments.table_rows) return vec4(not_a_number());
  return load_quad_or(absent, table, table_row, quad);
}

vec4 updated(uint quad) {
  const vec4 x = load_quad(arguments.x, row_of(arguments.x, group_index()), quad);
  if (!given(arguments.y)) return x;
  if (arguments.gated != 0 && table_row >= arguments.table_rows) return vec4(not_a_number());
  const vec4 y = load_quad(arguments.y, row_of(arguments.y, group_index()), quad) + load_quad_or(0, arguments.bias, 0, quad);
  return fma(y, load_quad_or(1, arguments.multiplier, table_row, quad), x);
}

// Less the mean, with zeros past the end of the row.
vec4 less_mean(vec4 x, float mean, uint quad) {
  return centered ? mix(vec4(0), x - mean, lessThan(quad * 4 + uvec4(0, 1, 2, 3), uvec4(arguments.x.columns))) : x;
}

void main() {
  const uint token = group_index();
  const uint quads = divide_up(arguments.x.columns, 4);
  if (given(arguments.rows)) table_row = load_index(arguments.rows, arguments.rows.data, token);
  const bool normalizes = given(arguments.result);
  float inverse_rms = 0;
  float mean = 0;
  if (centered && normalizes) {
    for (uint quad = thread_index(); quad < quads; quad += threads) mean += sum_of(less_mean(updated(quad), 0, quad));
    mean = reduce(vec2(mean, 0)).x / arguments.x.columns;
  }
  if (normalizes) {
    float squares = 0;
    for (uint quad = thread_index(); quad < quads; quad += threads) {
      const vec4 x = updated(quad);
      if (quad < kept_quads) kept[quad] = x;
      const vec4 deviations = less_mean(x, mean, quad);
      squares += dot(deviations, deviations);
    }
    inverse_rms = inversesqrt(reduce(vec2(squares, 0)).x / arguments.x.columns + arguments.eps);
  }
  for (uint quad = thread_index(); quad < quads; quad += threads) {
    const vec4 x = normalizes && quad < kept_quads ? kept[quad] : updated(quad);
    if (given(arguments.y)) store_quad(arguments.x, row_of(arguments.x, token), quad, x);
    if (!normalizes) continue;
    const vec4 factor = load_quad_or(1, arguments.weight, 0, quad) * (1 + table_quad(0, arguments.scale, quad));
    const vec4 values = less_mean(x, mean, quad) * inverse_rms * factor + table_quad(0, arguments.shift, quad);
    store_quad(arguments.result, row_of(arguments.result, token), quad, values * arguments.out_scale);
  }
}
