// Q8_0; the layout is in formats/q8_0.h.

void q8_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2, 32);
}

void q8_0_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = low_bytes(fetched.b) ^ 0x80808080u;
  result.codes[1] = high_bytes(fetched.b) ^ 0x80808080u;
  result.scale = vec2(half_field(fetched.a));
}
