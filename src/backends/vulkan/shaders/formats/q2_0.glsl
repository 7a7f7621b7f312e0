// Q2_0; the layout is in formats/q2_0.h.

void q2_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2 + run * 8, 8);
}

void q2_0_unpack(Fetched fetched, uint run, inout Run result) {
  [[unroll]] for (uint i = 0; i < 2; ++i) {
    const uvec4 bytes = bytes_of(low_bytes(fetched.b)[i]);
    const uvec4 nibbles = bytes | bytes << 12;
    result.codes[i] = (nibbles | nibbles << 6) & 0x03030303u;
  }
  result.scale = vec2(half_field(fetched.a));
}
