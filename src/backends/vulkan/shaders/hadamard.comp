// A workgroup takes whole blocks, counted through all tokens. The butterflies run within each quad, and then
// between quads in shared memory, two levels at a time.
#version 450
#define ARGUMENTS HadamardArguments
#include "common.glsl"
#include "values.glsl"

layout(constant_id = 2) const uint group_quads = 256;
layout(constant_id = 3) const uint block_quads = 256;
shared vec4 held[group_quads];

vec4 signs_of(uint quad, bool inverse) {
  return (arguments.inverse != 0) == inverse ? load_quad_or(1, arguments.signs, 0, quad) : vec4(1);
}

void main() {
  const uint first = group_index() * group_quads;
  const uint count = min(group_quads, arguments.total_quads - first);
  const uint row_quads = arguments.result.columns / 4;
  const uint piece_quads = arguments.x.columns / 4;
  for (uint i = thread_index(); i < count; i += threads) {
    const uint quad = (first + i) % row_quads;
    const uint piece = quad / piece_quads;
    const Wide row = row_of(arguments.x, (first + i) / row_quads, piece / arguments.inner, piece % arguments.inner);
    const vec4 x = load_quad(arguments.x, row, quad % piece_quads) * arguments.scale * signs_of(quad, false);
    const vec4 pairs = x.xxzz + x.yyww * vec4(1, -1, 1, -1);
    held[i] = pairs.xyxy + pairs.zwzw * vec4(1, 1, -1, -1);
  }
  uint step = 1;
  for (; 4 * step <= block_quads; step *= 4) {
    barrier();
    for (uint i = thread_index(); i < count / 4; i += threads) {
      const uint at = 4 * i - 3 * (i & (step - 1));
      const vec4 a = held[at], b = held[at + step], c = held[at + 2 * step], d = held[at + 3 * step];
      held[at] = (a + b) + (c + d);
      held[at + step] = (a - b) + (c - d);
      held[at + 2 * step] = (a + b) - (c + d);
      held[at + 3 * step] = (a - b) - (c - d);
    }
  }
  barrier();
  for (uint i = thread_index(); i < count; i += threads) {
    vec4 value = held[i];
    if (step < block_quads) value = held[i ^ step] + ((i & step) != 0 ? -value : value);  // an odd level
    const uint quad = (first + i) % row_quads;
    store_quad(arguments.result, row_of(arguments.result, (first + i) / row_quads), quad, value * signs_of(quad, true));
  }
}
