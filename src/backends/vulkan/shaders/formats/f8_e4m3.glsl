// F8_E4M3; the layout is in formats/f8_e4m3.h.

void f8_e4m3_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 32);
}

void f8_e4m3_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 bytes[2] = {low_bytes(fetched.a), high_bytes(fetched.a)};
  [[unroll]] for (uint i = 0; i < 8; ++i) {
    const uvec2 raised = uvec2(bytes[i / 4][i % 4]) << uvec2(8, 0);
    const uvec2 magnitudes = (raised >> 1) & 0x3F803F80u;
    const uvec2 halves = magnitudes | (raised & 0x80008000u) | ((magnitudes + 0x00800080u) & 0x40004000u);
    result.values[i] = unpack_halves(halves).xzyw * 256;
  }
}
