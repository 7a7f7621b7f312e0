// IQ2_S; the layout is in formats/iq2_s.h.
#include "iq2_xs.glsl"

void iq2_s_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 4, 4);
  fetched.c = fetch(block, 34 + run * 4, 4);
  fetched.d = fetch(block, 66 + run, 1);
  fetched.e = fetch(block, 74 + run, 1);
}

void iq2_s_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 tops = (uvec4(short_field(fetched.d)) << uvec4(8, 6, 4, 2)) & 0x300;
  iq2_codes(bytes_of(low_bytes(fetched.b).x) | tops, low_bytes(fetched.c).x, result);
  result.scale = iq2_xs_scales(fetched.a, fetched.e);
}
