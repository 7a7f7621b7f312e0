// IQ1_S; the layout is in formats/iq1_s.h.
#ifndef IQ1_S_GLSL
#define IQ1_S_GLSL

// `lowered` is 1 for an entry from which an eighth is subtracted, and else 0.
void iq1_codes(uvec4 indices, uvec4 lowered, inout Run result) {
  const uvec4 entries = codebook_entries(indices);
  const uvec4 shifts = (lowered - 1) & 0x02020202u;
  result.codes[0] = level_numbers(entries.xy) * 8 + shifts.xxyy;
  result.codes[1] = level_numbers(entries.zw) * 8 + shifts.zzww;
}

void iq1_s_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 4, 4);
  fetched.c = fetch(block, 34 + run * 2, 2);
}

void iq1_s_unpack(Fetched fetched, uint run, inout Run result) {
  const uint bits = short_field(fetched.c);
  const uvec4 tops = (uvec4(bits << 8) >> uvec4(0, 3, 6, 9)) & 0x700;
  iq1_codes(bytes_of(low_bytes(fetched.b).x) | tops, uvec4((bits >> 15) & 1), result);
  result.scale = vec2(half_field(fetched.a) * 0.125 * float((bits >> 11) & 14 | 1));
}

#endif
