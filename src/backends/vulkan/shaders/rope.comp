// qk_norm_rope on one of q, k and v. `lanes` threads share a head, whose values meet their partners in shared
// memory. In a plain call, a cache is Q8_0, or F16 in aligned quads.
#version 450
#define ARGUMENTS RopeArguments
#include "common.glsl"
#include "values.glsl"

#include "cache.glsl"

const uint thread_quads = 2;

shared float staged[threads * 8];
shared float squares[threads];
shared vec4 results[to_blocks ? threads * 2 : 1];  // from which one thread rounds a whole block

uint pair_of(uint column) {
  return arguments.interleaved != 0 ? column / 2 : column - (column >= arguments.pairs ? arguments.pairs : 0);
}

// Without branches between them, all loads are in flight at once.
vec4 table_quad(View table, uint position, uint quad) {
  uvec4 bits;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    bits[i] = InputWords(row_of(table, position, min(pair_of(quad * 4 + i), arguments.pairs - 1))).at[0];
  }
  return uintBitsToFloat(bits);
}

float rotated(uint start, uint column, float cosine, float sine) {
  const float own = staged[start + column];
  const uint pairs = arguments.pairs;
  if (column >= 2 * pairs) return own;
  const bool interleaved = arguments.interleaved != 0;
  const bool second = interleaved ? column % 2 == 1 : column >= pairs;
  const float partner = staged[start + (interleaved ? column ^ 1 : second ? column - pairs : column + pairs)];
  return own * cosine + (second ? partner : -partner) * sine;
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
  const uint type = plain_call ? type_f32 : arguments.heads.type;

  const uint position = given(arguments.positions) ? load_index(arguments.positions, row_of(arguments.positions, sequence), token) : token;
  vec4 values[thread_quads], weights[thread_quads], cosines[thread_quads], sines[thread_quads];
  [[unroll]] for (uint i = 0; i < thread_quads; ++i) {
    const uint quad = min(lane + i * lanes, divide_up(arguments.heads.columns, 4) - 1);
    values[i] = load_quad(arguments.heads, row, quad) + arguments.bias_scale * load_quad_or(0, arguments.bias, head, quad);
    weights[i] = load_quad_or(1, arguments.weight, 0, quad);
    cosines[i] = sines[i] = vec4(not_a_number());
    if (arguments.pairs == 0 || position >= arguments.table_rows) continue;
    cosines[i] = table_quad(arguments.cosines, position, quad);
    sines[i] = table_quad(arguments.sines, position, quad);
  }
  const Wide cached = given(arguments.cache) ? cache_row(arguments.cache, arguments.places, token, head) : Wide(0);

  float sum = 0;
  [[unroll]] for (uint i = 0; i < thread_quads; ++i) {
    const uint quad = lane + i * lanes;
    if (quad >= quads) continue;
    sum += dot(values[i], values[i]);
    [[unroll]] for (uint j = 0; j < 4; ++j) staged[start + quad * 4 + j] = values[i][j] * weights[i][j];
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
  [[unroll]] for (uint i = 0; i < thread_quads; ++i) {
    const uint quad = lane + i * lanes;
    if (quad >= quads) continue;
    [[unroll]] for (uint j = 0; j < 4; ++j) values[i][j] = rotated(start, quad * 4 + j, cosines[i][j], sines[i][j]);
    const uvec4 bits = pack_quad(type, values[i] * factor);
    if (plain_call) {
      Quads(row).at[quad] = bits;
    } else {
      store_packed(arguments.heads, row, quad, bits);
    }
    if (to_blocks) {
      results[first_thread * 2 + quad] = unpack_quad(type, bits);
    } else if (given(cached) && plain_call) {
      Pairs(cached).at[quad] = pack_halves(uintBitsToFloat(bits));
    } else if (given(cached)) {
      store_packed(arguments.cache, cached, quad, convert_quad(type, arguments.cache.type, bits));
    }
  }
  if (!to_blocks) return;

  barrier();
  if (lane >= quads / block_quads || !given(cached)) return;
  vec4 block[block_quads];
  [[unroll]] for (uint i = 0; i < block_quads; ++i) block[i] = results[first_thread * 2 + lane * block_quads + i];
  store_block(block_in(cached, lane), block);
}
