// IQ4_NL; the layout is in formats/iq4_nl.h.
#ifndef IQ4_NL_GLSL
#define IQ4_NL_GLSL

void iq4_nl_codes(uvec4 nibbles, inout Run result) {
  const uvec4 levels = uvec4(0x3F2D1801u, 0x766A5D4Fu, 0xA6998D81u, 0xF1D9C5B5u);
  result.codes[0] = look_up(nibbles, levels);
  result.codes[1] = look_up(nibbles >> 4, levels);
}

void iq4_nl_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2, 16);
}

void iq4_nl_unpack(Fetched fetched, uint run, inout Run result) {
  iq4_nl_codes(low_bytes(fetched.b), result);
  result.scale = vec2(half_field(fetched.a));
}

#endif
