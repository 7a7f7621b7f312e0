// IQ4_XS; the layout is in formats/iq4_xs.h.
#include "iq4_nl.glsl"

void iq4_xs_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 8);
  fetched.b = fetch(block, 8 + run * 16, 16);
}

void iq4_xs_unpack(Fetched fetched, uint run, inout Run result) {
  iq4_nl_codes(low_bytes(fetched.b), result);
  const uvec2 header = low_bytes(fetched.a).xy;
  const uint multiplier = ((header.y >> (run * 4)) & 15) | ((header.x >> (16 + run * 2)) & 3) << 4;
  result.scale = vec2(unpack_pair(header.x).x * (float(multiplier) - 32));
}
