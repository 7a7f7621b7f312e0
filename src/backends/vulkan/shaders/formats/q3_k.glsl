// Q3_K; the layout is in formats/q3_k.h.

void q3_k_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 32);
  fetched.b = fetch(block, 32 + run / 4 * 32, 32);
  fetched.c = fetch(block, 96, 14);
}

void q3_k_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = field(low_bytes(fetched.b), run % 4 * 2, 2) | field(low_bytes(fetched.a), run, 1) << 2;
  result.codes[1] = field(high_bytes(fetched.b), run % 4 * 2, 2) | field(high_bytes(fetched.a), run, 1) << 2;
  const uvec4 tail = low_bytes(fetched.c);
  const uvec2 bytes = run % 2 * 16 + uvec2(0, 8);
  const uvec2 low = (uvec2((run & 2) == 0 ? tail.x : tail.y) >> (bytes + (run & 4))) & 15;
  const uvec2 high = (tail.zz >> (bytes + (run & 6))) & 3;
  result.scale = unpack_pair(tail.w).x * (vec2(low | high << 4) - 32);
}
