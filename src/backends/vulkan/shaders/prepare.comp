// Makes a row of activations ready for a matmul: the optional norm, then a copy in f32, one in a rounded form,
// or both. A workgroup takes one row.
#version 450
#define ARGUMENTS PrepareArguments
#include "common.glsl"
#include "values.glsl"

#include "reduce.glsl"

layout(constant_id = 2) const uint form = form_floats;
const bool is_dealt = form == form_dealt_halves || form == form_crossed_halves;
const bool has_halves = form == form_halves || is_dealt;

Wide source;

vec4 weighted(vec4 values, uint quad) { return values * load_quad_or(1, arguments.norm_weight, 0, quad); }
vec4 load_weighted(uint quad) { return weighted(load_quad(arguments.x, source, quad), quad); }

void round_to_bytes(uint run, float inverse_rms) {
  float largest = 0;
  float poison = 0;  // max() drops a NaN, which must still reach the result
  for (uint i = 0; i < 8; ++i) {
    const vec4 sizes = abs(load_weighted(run * 8 + i));
    largest = max(largest, largest_of(sizes));
    poison += sum_of(sizes);
  }
  const float factor = largest > 1e-35 ? 127 / largest : 0;
  Words words = Words(row_of(arguments.rounded, group_index()));
  vec2 sums = vec2(0);
  for (uint i = 0; i < 8; ++i) {
    const vec4 codes = roundEven(load_weighted(run * 8 + i) * factor);
    const uvec4 bytes = (uvec4(ivec4(codes)) & 255) << uvec4(0, 8, 16, 24);
    words.at[run * 12 + i] = bytes.x | bytes.y | bytes.z | bytes.w;
    sums += i < 4 ? vec2(sum_of(codes), 0) : vec2(0, sum_of(codes));
  }
  const float scale = isnan(poison) ? poison : largest / 127 * inverse_rms;
  Quads(words).at[run * 3 + 2] = floatBitsToUint(vec4(scale, sums, 0));
}

void main() {
  const uint row = group_index();
  source = row_of(arguments.x, row / arguments.inner, row % arguments.inner);
  const uint quads = arguments.padded_runs * 8;
  vec2 measures = vec2(0);
  if (given(arguments.norm_weight) || has_halves) {
    for (uint quad = thread_index(); quad < quads; quad += threads) {
      const vec4 values = load_quad(arguments.x, source, quad);
      measures = join(measures, vec2(dot(values, values), largest_of(abs(weighted(values, quad)))));
    }
    measures = reduce(measures);
  }
  const float inverse_rms = given(arguments.norm_weight) ? inversesqrt(measures.x / arguments.x.columns + arguments.eps) : 1;
  const float factor = half_range_factor(measures.y * inverse_rms);
  if (has_halves && thread_index() == 0) {
    Words(row_of(arguments.factors, row)).at[0] = floatBitsToUint(inverse_of_power(factor));
  }
  if (given(arguments.floats) || form == form_halves) {
    for (uint quad = thread_index(); quad < quads; quad += threads) {
      const vec4 values = load_weighted(quad) * inverse_rms;
      if (given(arguments.floats)) Quads(row_of(arguments.floats, row)).at[quad] = floatBitsToUint(values);
      if (form == form_halves) Pairs(row_of(arguments.rounded, row)).at[quad] = pack_halves(values.xzyw * factor);
    }
  }
  for (uint piece = thread_index(); is_dealt && piece < quads / 4; piece += threads) {
    uvec4 pairs[2];
    [[unroll]] for (uint lane = 0; lane < 4; ++lane) {
      const uint second = piece / 8 % 2;
      const uint run = form == form_dealt_halves ? 2 * lane + second : lane / 2 * 4 + lane % 2 + 2 * second;
      const uvec2 halves = pack_halves((load_weighted(piece / 16 * 64 + run * 8 + piece % 8) * inverse_rms).xzyw * factor);
      pairs[0][lane] = halves.x;
      pairs[1][lane] = halves.y;
    }
    [[unroll]] for (uint i = 0; i < 2; ++i) Quads(row_of(arguments.rounded, row)).at[2 * piece + i] = pairs[i];
  }
  if (form == form_bytes) {
    for (uint run = thread_index(); run < arguments.padded_runs; run += threads) round_to_bytes(run, inverse_rms);
  }
}
