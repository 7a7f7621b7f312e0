// TQ1_0; the layout is in formats/tq1_0.h.

uvec4 tq1_0_digits(uvec4 bytes, uvec4 powers) {
  const uvec4 even = (((bytes & 0x00FF00FFu) * powers) & 0x00FF00FFu) * 3;
  const uvec4 odd = ((((bytes >> 8) & 0x00FF00FFu) * powers) & 0x00FF00FFu) * 3;
  return ((even >> 8) & 0x00030003u) | (odd & 0x03000300u);
}

void tq1_0_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, run < 5 ? 0 : 32, 32);
  fetched.b = fetch(block, 52, 2);
}

void tq1_0_unpack(Fetched fetched, uint run, inout Run result) {
  const uint digit = run < 5 ? run : 2 * (run - 5);
  const uint power = digit == 4 ? 81 : (0x1B090301u >> digit * 8) & 255;
  const uvec4 low = low_bytes(fetched.a);
  const uvec4 high = high_bytes(fetched.a);
  result.codes[0] = tq1_0_digits(low, uvec4(power));
  result.codes[1] = tq1_0_digits(run < 5 ? high : run < 7 ? low : high.xxxx,
                                 run < 7 ? uvec4(run < 5 ? power : 3 * power) : uvec4(1, 3, 9, 27));
  result.scale = vec2(half_field(fetched.b));
}
