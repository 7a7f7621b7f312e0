// Q5_0; the layout is in formats/q5_0.h.

void q5_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2, 20);
}

void q5_0_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 first = low_bytes(fetched.b);
  const uvec4 nibbles = uvec4(first.yzw, high_bytes(fetched.b).x);
  result.codes[0] = field(nibbles, 0, 4) | spread(first.x) << 4;
  result.codes[1] = field(nibbles, 4, 4) | spread(first.x >> 16) << 4;
  result.scale = vec2(half_field(fetched.a));
}
