// Copies a token's rows, bit for bit if the types agree. A thread takes four values, or a block of Q8_0.
// A plain call writes F16 in aligned quads.
#version 450
#define ARGUMENTS CopyArguments
#include "common.glsl"
#include "values.glsl"

#include "cache.glsl"

void round_block(uint token, uint row, uint block) {
  if (row >= arguments.inner) return;
  const Wide source = row_of(arguments.from, token, row);
  vec4 values[block_quads];
  [[unroll]] for (uint i = 0; i < block_quads + hidden_zero; ++i) values[i] = load_quad(arguments.from, source, block * block_quads + i);
  const Wide target = cache_row(arguments.to, arguments.places, token, row);
  if (given(target)) store_block(block_in(target, block), values);
}

void main() {
  const uint token = group_index() / arguments.row_blocks;
  const uint index = group_index() % arguments.row_blocks * threads + thread_index();
  const uint row_quads = divide_up(arguments.from.columns, 4);
  if (to_blocks) {
    round_block(token, index / (row_quads / block_quads), index % (row_quads / block_quads));
    return;
  }
  const uint row = index / row_quads;
  if (row >= arguments.inner) return;
  const Wide source = row_of(arguments.from, token, row);
  const uvec4 bits = plain_call ? Quads(source).at[index % row_quads] : load_packed(arguments.from, source, index % row_quads);
  const Wide target = given(arguments.places.slots) ? cache_row(arguments.to, arguments.places, token, row)
                                                    : row_of(arguments.to, token, row);
  if (!given(target)) return;
  if (plain_call) {
    Pairs(target).at[index % row_quads] = pack_halves(uintBitsToFloat(bits));
  } else {
    store_packed(arguments.to, target, index % row_quads, convert_quad(arguments.from.type, arguments.to.type, bits));
  }
}
