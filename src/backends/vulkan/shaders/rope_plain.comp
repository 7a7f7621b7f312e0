// The usual qk_norm_rope of a model, on q, k and v in one launch: all lies in aligned quads, the caches are f16,
// and there is no bias. A thread takes a quad, and reads its partners for itself. A decoding step spends most of
// this launch fetching code, of which this has a fifth of rope.comp's.
#version 450
#define ARGUMENTS PlainRopeArguments
#include "common.glsl"
#include "values.glsl"

#include "cache.glsl"

layout(constant_id = 3) const uint lanes = 32;  // threads that share a head
layout(constant_id = 4) const bool interleaved = false;
layout(constant_id = 5) const bool in_halves = false;  // the heads are f16, and not f32

shared vec4 squares[threads / 4];

vec4 quad_at(Wide row, uint quad) { return uintBitsToFloat(Quads(row).at[quad]); }

uvec4 bits_at(Wide row, uint quad) { return in_halves ? uvec4(Pairs(row).at[quad], 0, 0) : Quads(row).at[quad]; }
vec4 values_of(uvec4 bits) { return unpack_quad(in_halves ? type_f16 : type_f32, bits); }

void main() {
  const uint index = group_index() * (threads / lanes) + thread_index() / lanes;
  const uint token = min(index / arguments.token_heads, arguments.tokens - 1);
  const uint quad = min(thread_index() % lanes, arguments.q.columns / 4 - 1);
  const bool exists = index / arguments.token_heads == token && thread_index() % lanes == quad;
  uint head = index % arguments.token_heads;
  const bool is_query = head < arguments.q_heads;
  const bool is_value = head >= arguments.q_heads + arguments.k_heads;
  head -= is_query ? 0 : arguments.q_heads + (is_value ? arguments.k_heads : 0);
  const uint position = load_index(arguments.places.positions, arguments.places.positions.data, token);
  // Older glslc makes invalid code of a ?: between structs in a uniform block.
  View view = arguments.k;
  if (is_query) view = arguments.q;
  if (is_value) view = arguments.v;
  const Wide row = row_of(view, token, head);

  const uint pair_quads = arguments.pairs / 4;
  const bool turns = quad < 2 * pair_quads;
  const bool is_second = !interleaved && quad >= pair_quads;
  const uint partner_quad = interleaved || !turns ? quad : is_second ? quad - pair_quads : quad + pair_quads;
  uvec4 bits = exists ? bits_at(row, quad) : uvec4(0);
  const uvec4 partner_bits = exists ? bits_at(row, partner_quad) : uvec4(0);
  const uint table_row = min(position, arguments.table_rows - 1);
  const uint table_quad = !turns ? 0 : interleaved ? quad / 2 : min(quad, partner_quad);
  vec4 cosines = quad_at(row_of(arguments.cosines, table_row), table_quad);
  vec4 sines = quad_at(row_of(arguments.sines, table_row), table_quad);
  const vec4 given_values = values_of(bits);
  vec4 values = given_values;
  vec4 partners = values_of(partner_bits);
  const Wide weight = is_query ? arguments.q_weight : arguments.k_weight;
  if (given(weight)) {
    values *= quad_at(weight, quad);
    partners *= quad_at(weight, partner_quad);
  }
  View cache = arguments.k_cache;
  if (is_value) cache = arguments.v_cache;
  const Wide cached = is_query ? Wide(0) : cache_row(cache, arguments.places, token, head);
  squares[thread_index() / 4][thread_index() % 4] = dot(given_values, given_values);
  barrier();
  if (!exists) return;

  float factor = is_query ? arguments.q_scale : 1;
  if (arguments.normalized != 0) {
    vec4 sums = vec4(0);
    [[unroll]] for (uint i = 0; i < lanes / 4; ++i) sums += squares[thread_index() / lanes * (lanes / 4) + i];
    factor *= inversesqrt(sum_of(sums) / arguments.q.columns + arguments.eps);
  }
  if (interleaved) {
    cosines = quad % 2 == 0 ? cosines.xxyy : cosines.zzww;
    sines = quad % 2 == 0 ? sines.xxyy : sines.zzww;
    partners = partners.yxwz * vec4(1, -1, 1, -1);
  }
  if (turns) values = position == table_row ? values * cosines + (is_second ? partners : -partners) * sines : vec4(not_a_number());
  if (!is_value) {
    bits = pack_quad(in_halves ? type_f16 : type_f32, values * factor);
    if (in_halves) {
      Pairs(row).at[quad] = bits.xy;
    } else {
      Quads(row).at[quad] = bits;
    }
  }
  if (given(cached)) Pairs(cached).at[quad] = in_halves ? bits.xy : pack_halves(uintBitsToFloat(bits));
}
