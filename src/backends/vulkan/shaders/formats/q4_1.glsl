// Q4_1; the layout is in formats/q4_1.h.

void q4_1_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 20);
}

void q4_1_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 first = low_bytes(fetched.a);
  const uvec4 nibbles = uvec4(first.yzw, high_bytes(fetched.a).x);
  result.codes[0] = field(nibbles, 0, 4);
  result.codes[1] = field(nibbles, 4, 4);
  result.scale = unpack_pair(first.x).xx;
  result.minimum = -unpack_pair(first.x).yy;
}
