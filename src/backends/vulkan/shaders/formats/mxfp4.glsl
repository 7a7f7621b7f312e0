// MXFP4; the layout is in formats/mxfp4.h.
#ifndef MXFP4_GLSL
#define MXFP4_GLSL

// Twice the E2M1 values plus 12, four at a time. The magnitudes 0 to 7 become 0, 1, 2, 3, 4, 6, 8 and 12.
uvec4 mxfp4_codes(uvec4 nibbles) {
  const uvec4 large = field(nibbles, 2, 1);
  const uvec4 largest = large & (nibbles >> 1) & nibbles;
  const uvec4 magnitudes = field(nibbles, 0, 3) + (nibbles & (large * 3)) + largest * 2;
  const uvec4 negative = field(nibbles, 3, 1) * 255;
  return 0x0C0C0C0Cu + magnitudes - (magnitudes & negative) * 2;
}

void mxfp4_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 1);
  fetched.b = fetch(block, 1, 16);
}

void mxfp4_unpack(Fetched fetched, uint run, inout Run result) {
  result.codes[0] = mxfp4_codes(low_bytes(fetched.b));
  result.codes[1] = mxfp4_codes(low_bytes(fetched.b) >> 4);
  const uint exponent = short_field(fetched.a) & 255;
  result.scale = vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23));
}

#endif
