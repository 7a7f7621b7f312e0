// F16: IEEE half precision.

void f16_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 32);
  fetched.b = fetch(block, 32, 32);
}

void f16_unpack(Fetched fetched, uint run, inout Run result) {
  const uvec4 bytes[4] = {low_bytes(fetched.a), high_bytes(fetched.a), low_bytes(fetched.b), high_bytes(fetched.b)};
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    result.values[2 * i] = unpack_halves(bytes[i].xy);
    result.values[2 * i + 1] = unpack_halves(bytes[i].zw);
  }
}
