// F32: IEEE single precision.

void f32_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 32);
  fetched.b = fetch(block, 32, 32);
  fetched.c = fetch(block, 64, 32);
  fetched.d = fetch(block, 96, 32);
}

void f32_unpack(Fetched fetched, uint run, inout Run result) {
  const Span spans[4] = {fetched.a, fetched.b, fetched.c, fetched.d};
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    result.values[2 * i] = uintBitsToFloat(low_bytes(spans[i]));
    result.values[2 * i + 1] = uintBitsToFloat(high_bytes(spans[i]));
  }
}
