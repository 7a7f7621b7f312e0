// IQ2_XXS; the layout is in formats/iq2_xxs.h.
#ifndef IQ2_XXS_GLSL
#define IQ2_XXS_GLSL

// Four fields of 7 sign bits as bytes, each with an eighth bit that makes its count of ones even.
uint iq2_signs(uvec4 fields) {
  const uvec4 bytes = (fields | (uvec4(bitCount(fields)) & 1) << 7) << uvec4(0, 8, 16, 24);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

uint iq2_xxs_signs(uint word) { return iq2_signs((uvec4(word) >> uvec4(0, 7, 14, 21)) & 127); }

// The levels 0, 1 and 2 are 8, 25 and 43.
void iq2_codes(uvec4 indices, uint signs, inout Run result) {
  const uvec4 entries = codebook_entries(indices);
  [[unroll]] for (uint i = 0; i < 2; ++i) {
    const uvec4 numbers = level_numbers(i == 0 ? entries.xy : entries.zw);
    result.codes[i] = with_signs(0x08080808u + numbers * 17 + field(numbers, 1, 1), signs >> 16 * i);
  }
}

void iq2_xxs_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 8, 8);
}

void iq2_xxs_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec2 words = low_bytes(fetched.b).xy;
  iq2_codes(bytes_of(words.x), iq2_xxs_signs(words.y), result);
  result.scale = vec2(half_field(fetched.a) * 0.125 * float(words.y >> 27 | 1));
}

#endif
