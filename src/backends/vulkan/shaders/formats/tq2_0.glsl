// TQ2_0; the layout is in formats/tq2_0.h.

void tq2_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, run / 4 * 32, 32);
  fetched.b = fetch(block, 64, 2);
}

void tq2_0_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = field(low_bytes(fetched.a), run % 4 * 2, 2);
  result.codes[1] = field(high_bytes(fetched.a), run % 4 * 2, 2);
  result.scale = vec2(half_field(fetched.b));
}
