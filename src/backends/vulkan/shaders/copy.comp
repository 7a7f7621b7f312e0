// Copies a token's rows, bit for bit if the types agree. A thread takes four values.
#version 450
#define ARGUMENTS CopyArguments
#include "common.glsl"
#include "values.glsl"

#include "cache.glsl"

void main() {
  const uint token = group_index() / arguments.row_blocks;
  const uint index = group_index() % arguments.row_blocks * threads + thread_index();
  const uint row_quads = divide_up(arguments.from.columns, 4);
  const uint row = index / row_quads;
  if (row >= arguments.inner) return;
  const uvec4 bits = load_packed(arguments.from, row_of(arguments.from, token, row), index % row_quads);
  const Wide target = given(arguments.places.slots) ? cache_row(arguments.to, arguments.places, token, row)
                                                    : row_of(arguments.to, token, row);
  if (!given(target)) return;
  store_packed(arguments.to, target, index % row_quads, convert_quad(arguments.from.type, arguments.to.type, bits));
}
