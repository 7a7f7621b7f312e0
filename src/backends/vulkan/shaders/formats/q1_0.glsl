// Q1_0; the layout is in formats/q1_0.h.

void q1_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 4, 2);
  fetched.c = fetch(block, 4 + run * 4, 2);
}

void q1_0_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = spread(short_field(fetched.b)) << 1;
  result.codes[1] = spread(short_field(fetched.c)) << 1;
  result.scale = vec2(half_field(fetched.a));
}
