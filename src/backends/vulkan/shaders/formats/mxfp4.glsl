// MXFP4; the layout is in formats/mxfp4.h.
#ifndef MXFP4_GLSL
#define MXFP4_GLSL

// Twice the E2M1 values plus 12, of the low and the high nibbles. The magnitudes 0 to 7 become 0, 1, 2, 3, 4, 6, 8 and 12.
void mxfp4_codes(uvec4 nibbles, out uvec4 low, out uvec4 high) {
  const uvec4 large = nibble_bit(nibbles, 2);
  const uvec4 largest = large & (nibbles >> 1) & nibbles;
  const uvec4 magnitudes = (nibbles & 0x77777777u) + (nibbles & (large * 3)) + largest * 2;
  const uvec4 is_negative = nibble_bit(nibbles, 3) * 15;
  const uvec4 added = magnitudes & ~is_negative;
  const uvec4 taken = magnitudes & is_negative;
  low = 0x0C0C0C0Cu + field(added, 0, 4) - field(taken, 0, 4);
  high = 0x0C0C0C0Cu + field(added, 4, 4) - field(taken, 4, 4);
}

void mxfp4_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 1);
  fetched.b = fetch(block, 1, 16);
}

void mxfp4_unpack(Fetched fetched, uint run, inout Run result) {
  mxfp4_codes(low_bytes(fetched.b), result.codes[0], result.codes[1]);
  const uint exponent = short_field(fetched.a) & 255;
  result.scale = vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23));
}

#endif
