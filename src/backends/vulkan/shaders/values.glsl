// Loads and stores of activations and ids, of any type and alignment. All accesses are whole words, since
// narrower ones are an optional feature. A quad is four neighbouring values.

const uint type_f32 = 0;
const uint type_f16 = 1;
const uint type_i64 = 27;

float not_a_number() { return uintBitsToFloat(0x7FC00000u); }

// Anything negative or beyond 32 bits comes out as 2^31 or more, which no axis reaches.
uint load_index(View view, Wide row, uint column) {
  if (plain_call || view.type != type_i64) return InputWords(row).at[column];
  const uvec2 halves = Pairs(row).at[column];
  return halves.y == 0 ? halves.x : ~0u;
}

uint load_bits(View view, Wide row, uint column) {
  const uint offset = (row.x & 2) + column * (view.type == type_f32 ? 4 : 2);
  const uint word = Words(Wide(row.x & ~3u, row.y)).at[offset / 4];
  return view.type == type_f32 ? word : (word >> (offset % 4 * 8)) & 0xFFFF;
}

bool is_whole_quad(View view, Wide row, uint quad) {
  return (row.x & (view.type == type_f32 ? 15 : 7)) == 0 && quad * 4 + 4 <= view.columns;
}

// A quad as it lies in memory: 16-bit values fill only x and y. Zeros follow the row's end.
uvec4 load_packed(View view, Wide row, uint quad) {
  if (is_whole_quad(view, row, quad)) {
    if (view.type == type_f32) return Quads(row).at[quad];
    return uvec4(Pairs(row).at[quad], 0, 0);
  }
  uvec4 bits = uvec4(0);
  [[dont_unroll]] for (uint i = 0; i < 4; ++i) {
    bits = uvec4(bits.yzw, quad * 4 + i < view.columns ? load_bits(view, row, quad * 4 + i) : 0);
  }
  return view.type == type_f32 ? bits : uvec4(bits.xz | bits.yw << 16, 0, 0);
}

void store_packed(View view, Wide row, uint quad, uvec4 bits) {
  if (is_whole_quad(view, row, quad)) {
    if (view.type == type_f32) {
      Quads(row).at[quad] = bits;
    } else {
      Pairs(row).at[quad] = bits.xy;
    }
    return;
  }
  if (view.type != type_f32) bits = (bits.xxyy >> uvec4(0, 16, 0, 16)) & 0xFFFF;
  Words words = Words(Wide(row.x & ~3u, row.y));
  [[dont_unroll]] for (uint column = quad * 4; column < min(quad * 4 + 4, view.columns); ++column) {
    if (view.type == type_f32) {
      words.at[column] = bits.x;
    } else {
      // The word's other half belongs to another thread, or to the caller.
      const uint offset = (row.x & 2) + column * 2;
      atomicAnd(words.at[offset / 4], 0xFFFF0000u >> (offset % 4 * 8));
      atomicOr(words.at[offset / 4], bits.x << (offset % 4 * 8));
    }
    bits = bits.yzwx;
  }
}

// Two f16 values. A subnormal one is its low bits times 2^-24, which is a normal f32.
vec2 unpack_pair(uint bits) {
  const vec2 values = unpackHalf2x16(bits);
  if (keeps_subnormals) return values;
  const uvec2 halves = uvec2(bits, bits >> 16);
  const uvec2 small = floatBitsToUint(vec2(halves & 0x3FF) * (1.0 / (1 << 24))) | (halves & 0x8000) << 16;
  return mix(values, uintBitsToFloat(small), equal(halves & 0x7C00, uvec2(0)));
}

vec4 unpack_halves(uvec2 bits) { return vec4(unpack_pair(bits.x), unpack_pair(bits.y)); }
vec4 unpack_bfloats(uvec2 bits) { return uintBitsToFloat((bits.xxyy << uvec4(16, 0, 16, 0)) & 0xFFFF0000u); }

// code - zero, exactly. Going through f16 takes no conversion from integers, which is slow on many GPUs.
vec4 centred_codes(uint codes, uint zero) {
  const uvec2 raised = (uvec2(codes, codes >> 8) & 0x00FF00FFu) | 0x64006400u;  // 1024 + code, never subnormal
  precise vec4 centred = vec4(unpackHalf2x16(raised.x), unpackHalf2x16(raised.y)).xzyw - float(1024 + zero);
  return centred;
}

vec4 unpack_quad(uint type, uvec4 bits) {
  if (type == type_f32) return uintBitsToFloat(bits);
  return type == type_f16 ? unpack_halves(bits.xy) : unpack_bfloats(bits.xy);
}

// packHalf2x16 may truncate, so an addition first rounds away the bits that do not fit.
uvec2 pack_halves(vec4 values) {
  const uvec4 bits = floatBitsToUint(values);
  const vec4 large = uintBitsToFloat(clamp(bits & 0x7F800000u, 113u << 23, 143u << 23) + (13u << 23));
  precise vec4 sum = abs(values) + large;
  precise vec4 rounded = sum - large;
  uvec2 halves = uvec2(packHalf2x16(rounded.xy), packHalf2x16(rounded.zw));
  if (!keeps_subnormals) {
    // Below 2^-14, the sum's low bits are the result.
    const uvec4 small = mix(uvec4(0), floatBitsToUint(sum) & 0x7FF, lessThan(bits & 0x7F800000u, uvec4(113u << 23)));
    halves |= small.xz | small.yw << 16;
  }
  return halves | ((bits.xz >> 16) & 0x8000u) | (bits.yw & 0x80000000u);
}

uvec2 pack_bfloats(vec4 values) {
  const uvec4 bits = floatBitsToUint(values);
  const bvec4 is_nan = greaterThan(bits & 0x7FFFFFFFu, uvec4(0x7F800000u));
  const uvec4 rounded = mix(bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000, is_nan);
  return (rounded.xz >> 16) | (rounded.yw & 0xFFFF0000u);
}

uvec4 pack_quad(uint type, vec4 values) {
  if (type == type_f32) return floatBitsToUint(values);
  return uvec4(type == type_f16 ? pack_halves(values) : pack_bfloats(values), 0, 0);
}

// Bit for bit, if the types agree.
uvec4 convert_quad(uint from, uint to, uvec4 bits) { return from == to ? bits : pack_quad(to, unpack_quad(from, bits)); }

float load_value(View view, Wide row, uint column) {
  if (plain_call) return uintBitsToFloat(Words(row).at[column]);
  return unpack_quad(view.type, uvec4(load_bits(view, row, column), 0, 0, 0)).x;
}

vec4 load_quad(View view, Wide row, uint quad) {
  if (plain_call) return quad * 4 < view.columns ? uintBitsToFloat(Quads(row).at[quad]) : vec4(0);
  return unpack_quad(view.type, load_packed(view, row, quad));
}

// Of an optional argument.
vec4 load_quad_or(float absent, View view, uint row, uint quad) {
  return given(view) ? load_quad(view, row_of(view, row), quad) : vec4(absent);
}

void store_quad(View view, Wide row, uint quad, vec4 values) {
  if (!plain_call) {
    store_packed(view, row, quad, pack_quad(view.type, values));
  } else if (quad * 4 < view.columns) {
    Quads(row).at[quad] = floatBitsToUint(values);
  }
}

float sum_of(vec4 values) { return (values.x + values.y) + (values.z + values.w); }
float largest_of(vec4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }

// The power of two that brings a magnitude just below 2^14, well inside f16's range.
float half_range_factor(float largest) {
  return uintBitsToFloat(clamp(267 - (floatBitsToUint(largest) >> 23), 2u, 252u) << 23);
}

float inverse_of_power(float power) { return uintBitsToFloat((254u << 23) - floatBitsToUint(power)); }
