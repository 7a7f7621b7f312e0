// IQ3_XXS; the layout is in formats/iq3_xxs.h.
#include "iq2_xxs.glsl"

void iq3_xxs_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 8, 8);
  fetched.c = fetch(block, 66 + run * 4, 4);
}

void iq3_xxs_unpack(Fetched fetched, uint run, inout Run result) {
  const uint word = low_bytes(fetched.c).x;
  const uint signs = iq2_xxs_signs(word);
  [[unroll]] for (uint i = 0; i < 2; ++i) {
    result.codes[i] = with_signs(codebook_entries(bytes_of(low_bytes(fetched.b)[i])), signs >> 16 * i);
  }
  result.scale = vec2(half_field(fetched.a) * 0.25 * float(word >> 27 | 1));
}
