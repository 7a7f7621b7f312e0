// IQ1_M; the layout is in formats/iq1_m.h.
#include "iq1_s.glsl"

void iq1_m_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, run * 4, 4);
  fetched.b = fetch(block, 32 + run * 2, 2);
  fetched.c = fetch(block, 48, 8);
}

void iq1_m_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 nibbles = uvec4(short_field(fetched.b)) >> uvec4(0, 4, 8, 12);
  iq1_codes(bytes_of(low_bytes(fetched.a).x) | (nibbles & 7) << 8, (nibbles >> 3) & 1, result);
  const uvec2 words = low_bytes(fetched.c).xy;
  const uint parts = ((words.x >> 12) & 0x000F000Fu) | ((words.y >> 4) & 0x0F000F00u);
  const uint multipliers = (run < 4 ? words.x : words.y) >> ((run & 2) * 8 + (run & 1) * 6);
  result.scale = unpack_pair(parts | parts >> 12).x * 0.125 * vec2(((uvec2(multipliers) >> uvec2(0, 3)) & 7) * 2 + 1);
}
