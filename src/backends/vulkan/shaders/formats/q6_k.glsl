// Q6_K; the layout is in formats/q6_k.h.

void q6_k_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, run / 4 * 64 + run % 2 * 32, 32);
  fetched.b = fetch(block, 128 + run / 4 * 32, 32);
  fetched.c = fetch(block, 192 + run * 2, 2);
  fetched.d = fetch(block, 208, 2);
  if (pair_distance != 0) fetched.e = fetch(block, 196 + run * 2, 2);
}

void q6_k_unpack(Fetched fetched, uint run, inout Run result) {
  const uint nibble = (run & 2) * 2;
  const uint pair = run % 4 * 2;
  result.codes[0] = field(low_bytes(fetched.a), nibble, 4) | field(low_bytes(fetched.b), pair, 2) << 4;
  result.codes[1] = field(high_bytes(fetched.a), nibble, 4) | field(high_bytes(fetched.b), pair, 2) << 4;
  const int multipliers = int(pair_distance != 0 && (run & 2) != 0 ? short_field(fetched.e) : short_field(fetched.c));
  result.scale = half_field(fetched.d) * vec2(bitfieldExtract(multipliers, 0, 8), bitfieldExtract(multipliers, 8, 8));
}
