// IQ4_NL; the layout is in formats/iq4_nl.h.
#ifndef IQ4_NL_GLSL
#define IQ4_NL_GLSL

// Replaces each nibble by that one of a table. Each of its bits halves the candidates. The first does so by a
// product, since a GPU has other units for those.
uvec4 look_up(uvec4 nibbles, uvec2 table) {
  uvec4 candidates[8];
  [[unroll]] for (uint i = 0; i < 8; ++i) {
    const uint even = table[i / 4] >> i % 4 * 8 & 15;
    const uint odd = table[i / 4] >> i % 4 * 8 + 4 & 15;
    candidates[i] = nibble_bit(nibbles, 0) * (odd - even) + even * 0x11111111u;
  }
  [[unroll]] for (uint bit = 1; bit < 4; ++bit) {
    const uvec4 mask = nibble_bit(nibbles, bit) * 15;
    [[unroll]] for (uint i = 0; i < 8 >> bit; ++i) candidates[i] = (candidates[2 * i] & ~mask) | (candidates[2 * i + 1] & mask);
  }
  return candidates[0];
}

// The levels plus 128 are 01 18 2D 3F 4F 5D 6A 76 81 8D 99 A6 B5 C5 D9 F1. Only the second digit needs a table,
// since the first is the level's number, less one from 9 to 14.
void iq4_nl_codes(uvec4 nibbles, inout Run result) {
  const uvec4 low_bits_differ = (nibbles ^ nibbles >> 1) | (nibbles ^ nibbles >> 2);
  const uvec4 first = nibbles - (nibble_bit(nibbles, 3) & low_bits_differ);
  const uvec4 second = look_up(nibbles, uvec2(0x6ADFFD81u, 0x195569D1u));
  result.codes[0] = (first << 4 & 0xF0F0F0F0u) | field(second, 0, 4);
  result.codes[1] = (first & 0xF0F0F0F0u) | field(second, 4, 4);
}

void iq4_nl_fetch(Block block, uint run, inout Fetched fetched) {
  fetched.a = fetch(block, 0, 2);
  fetched.b = fetch(block, 2, 16);
}

void iq4_nl_unpack(Fetched fetched, uint run, inout Run result) {
  iq4_nl_codes(low_bytes(fetched.b), result);
  result.scale = vec2(half_field(fetched.a));
}

#endif
