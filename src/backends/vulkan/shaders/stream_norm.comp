// stream_norm, with a workgroup for each stream of a token.
#version 450
#define ARGUMENTS StreamArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "reduce.glsl"

uint token;
uint stream;
uint quads;

vec4 stream_quad(View view, uint quad) { return load_quad(view, row_of(view, token, stream), quad); }

float affinity_logit() {
  float sum = 0;
  for (uint quad = thread_index(); quad < quads; quad += threads) {
    sum += dot(stream_quad(arguments.query, quad), stream_quad(arguments.key, quad));
  }
  sum = reduce(vec2(sum, 0)).x;
  const float magnitude = abs(sum) * inversesqrt(float(arguments.x.columns));
  return isnan(sum) ? sum : sign(sum) * sqrt(max(magnitude, arguments.least_affinity));
}

void main() {
  token = group_index() / arguments.streams;
  stream = group_index() % arguments.streams;
  quads = divide_up(arguments.x.columns, 4);
  float share = arguments.y_scale;
  if (given(arguments.gate)) share *= logistic(vec4(load_value(arguments.gate, row_of(arguments.gate, token), stream))).x;
  if (given(arguments.query)) share *= logistic(vec4(affinity_logit())).x;

  float squares = 0;
  for (uint quad = thread_index(); quad < quads; quad += threads) {
    vec4 x = arguments.overwrite != 0 ? vec4(0) : stream_quad(arguments.x, quad);
    if (given(arguments.y)) {
      x = fma(load_quad(arguments.y, row_of(arguments.y, token), quad), vec4(share), x);
      store_quad(arguments.x, row_of(arguments.x, token, stream), quad, x);
    }
    squares += dot(x, x);
  }
  const float factor = inversesqrt(reduce(vec2(squares, 0)).x / arguments.x.columns + arguments.eps) * arguments.out_scale;
  for (uint quad = thread_index(); quad < quads; quad += threads) {
    const vec4 weight = load_quad(arguments.weight, row_of(arguments.weight, stream), quad);
    store_quad(arguments.result, row_of(arguments.result, token, stream), quad, stream_quad(arguments.x, quad) * factor * weight);
  }
}
