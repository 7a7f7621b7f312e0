// Q4_0; the layout is in formats/q4_0.h.

void q4_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2, 16);
}

void q4_0_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = field(low_bytes(fetched.b), 0, 4);
  result.codes[1] = field(low_bytes(fetched.b), 4, 4);
  result.scale = vec2(half_field(fetched.a));
}
