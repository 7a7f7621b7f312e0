// IQ2_XS; the layout is in formats/iq2_xs.h.
#ifndef IQ2_XS_GLSL
#define IQ2_XS_GLSL
#include "iq2_xxs.glsl"

vec2 iq2_xs_scales(Span scale, Span nibbles) {
  return half_field(scale) * 0.125 * vec2(((uvec2(short_field(nibbles)) >> uvec2(0, 4)) & 15) * 2 + 1);
}

void iq2_xs_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 8, 8);
  fetched.c = fetch(block, 66 + run, 1);
}

void iq2_xs_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 shorts = (low_bytes(fetched.b).xxyy >> uvec4(0, 16, 0, 16)) & 0xFFFF;
  iq2_codes(shorts & 511, iq2_signs(shorts >> 9), result);
  result.scale = iq2_xs_scales(fetched.a, fetched.c);
}

#endif
