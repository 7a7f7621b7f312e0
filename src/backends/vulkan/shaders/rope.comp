// qk_norm_rope on one of q, k and v. `lanes` threads share a head, whose values meet their partners in shared
// memory. Each thread holds at most two quads.
#version 450
#define ARGUMENTS RopeArguments
#include "common.glsl"
#include "values.glsl"

#include "cache.glsl"

shared float staged[threads * 8];
shared float squares[threads];
shared vec4 results[to_blocks ? threads * 2 : 1];  // from which one thread rounds a whole block

float table_entry(View table, uint position, uint pair) {
  return position < arguments.table_rows ? uintBitsToFloat(InputWords(row_of(table, position, pair)).at[0]) : not_a_number();
}

float rotated(uint start, uint column, uint position) {
  const float own = staged[start + column];
  const uint pairs = arguments.pairs;
  if (column >= 2 * pairs) return own;
  const bool interleaved = arguments.interleaved != 0;
  const bool second = interleaved ? column % 2 == 1 : column >= pairs;
  const uint pair = interleaved ? column / 2 : column - (second ? pairs : 0);
  const float partner = staged[start + (interleaved ? column ^ 1 : second ? pair : pair + pairs)];
  return own * table_entry(arguments.cosines, position, pair) +
         (second ? partner : -partner) * table_entry(arguments.sines, position, pair);
}

void main() {
  const uint lanes = arguments.lanes;
  const uint lane = thread_index() % lanes;
  const uint first_thread = thread_index() - lane;
  // Threads past the last head look at that one, and have no quads of it.
  const uint own_index = group_index() * (threads / lanes) + thread_index() / lanes;
  const uint index = min(own_index, arguments.total - 1);
  const uint quads = own_index == index ? divide_up(arguments.heads.columns, 4) : 0;
  const uint head = index % arguments.count;
  const uint token = index / arguments.count % arguments.tokens;
  const uint sequence = index / arguments.count / arguments.tokens;
  const Wide row = row_of(arguments.heads, sequence, token, head);
  const uint start = first_thread * 8;

  float sum = 0;
  for (uint quad = lane; quad < quads; quad += lanes) {
    vec4 values = load_quad(arguments.heads, row, quad) + arguments.bias_scale * load_quad_or(0, arguments.bias, head, quad);
    sum += dot(values, values);
    values *= load_quad_or(1, arguments.weight, 0, quad);
    [[unroll]] for (uint i = 0; i < 4; ++i) staged[start + quad * 4 + i] = values[i];
  }
  squares[thread_index()] = sum;
  barrier();
  if (quads == 0 && !to_blocks) return;

  float factor = arguments.scale;
  if (arguments.normalized != 0) {
    sum = 0;
    for (uint i = 0; i < lanes; ++i) sum += squares[first_thread + i];
    factor *= inversesqrt(sum / arguments.heads.columns + arguments.eps);
  }
  const uint position = given(arguments.positions) ? load_index(arguments.positions, row_of(arguments.positions, sequence), token) : token;
  const Wide cached = given(arguments.cache) ? cache_row(arguments.cache, arguments.places, token, head) : Wide(0);
  for (uint quad = lane; quad < quads; quad += lanes) {
    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; ++i) values[i] = rotated(start, quad * 4 + i, position);
    const uvec4 bits = pack_quad(arguments.heads.type, values * factor);
    store_packed(arguments.heads, row, quad, bits);
    if (to_blocks) {
      results[first_thread * 2 + quad] = unpack_quad(arguments.heads.type, bits);
    } else if (given(cached)) {
      store_packed(arguments.cache, cached, quad, convert_quad(arguments.heads.type, arguments.cache.type, bits));
    }
  }
  if (!to_blocks) return;

  barrier();
  if (lane >= quads / block_quads || !given(cached)) return;
  vec4 block[block_quads];
  [[unroll]] for (uint i = 0; i < block_quads; ++i) block[i] = results[first_thread * 2 + lane * block_quads + i];
  store_block(block_in(cached, lane), block);
}
