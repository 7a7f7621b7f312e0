// Q2_K; the layout is in formats/q2_k.h.

void q2_k_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, run * 2, 2);
  fetched.b = fetch(block, 16 + run / 4 * 32, 32);
  fetched.c = fetch(block, 80, 2);
  fetched.d = fetch(block, 82, 2);
  if (pair_distance != 0) fetched.e = fetch(block, 4 + run * 2, 2);
}

void q2_k_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = field(low_bytes(fetched.b), run % 4 * 2, 2);
  result.codes[1] = field(high_bytes(fetched.b), run % 4 * 2, 2);
  const uvec2 both = uvec2(pair_distance != 0 && (run & 2) != 0 ? short_field(fetched.e) : short_field(fetched.a)) >> uvec2(0, 8);
  result.scale = half_field(fetched.c) * vec2(both & 15);
  result.minimum = half_field(fetched.d) * vec2((both >> 4) & 15);
}
