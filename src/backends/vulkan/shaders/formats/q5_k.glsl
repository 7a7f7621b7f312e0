// Q5_K; the layout is in formats/q5_k.h.
#include "q4_k.glsl"

void q5_k_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 16);
  fetched.b = fetch(block, 48 + run / 2 * 32, 32);
  fetched.c = fetch(block, 16, 32);
}

void q5_k_unpack(Fetched fetched, uint run, inout Run result) {
  q4_k_unpack(fetched, run, result);
  result.codes[0] |= field(low_bytes(fetched.c), run, 1) << 4;
  result.codes[1] |= field(high_bytes(fetched.c), run, 1) << 4;
}
