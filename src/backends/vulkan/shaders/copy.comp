// Copies a token's rows, bit for bit if the types agree. A thread takes four values.
#version 450
#define ARGUMENTS CopyArguments
#include "common.glsl"
#include "values.glsl"

void main() {
  const uint token = group_index() / arguments.row_blocks;
  const uint index = group_index() % arguments.row_blocks * threads + thread_index();
  const uint row_quads = divide_up(arguments.from.columns, 4);
  const uint row = index / row_quads;
  if (row >= arguments.inner) return;
  uvec4 bits = load_packed(arguments.from, row_of(arguments.from, token, row), index % row_quads);
  if (arguments.from.type != arguments.to.type) bits = pack_quad(arguments.to.type, unpack_quad(arguments.from.type, bits));

  Wide target = row_of(arguments.to, token, row);
  if (given(arguments.slots)) {
    const uint slot = load_index(arguments.slots, arguments.slots.data, token);
    const uint position = load_index(arguments.positions, arguments.positions.data, token);
    if (slot >= arguments.slot_count || position >= arguments.capacity) return;
    target = row_of(arguments.to, slot, position, row);
  }
  store_packed(arguments.to, target, index % row_quads, bits);
}
