// The blocks of a Q8_0 cache: an f16 scale and 32 signed codes. A block starts at an even address, so it
// touches nine words, and shares the first or the last of them with a neighbour.

const uint type_q8_0 = 8;
const uint block_quads = 8;

Wide block_in(Wide row, uint block) { return advance(row, block * 34); }
Wide first_word_of(Wide block) { return Wide(block.x & ~3u, block.y); }
// Whether the scale is the high half of the first word, so that the codes fill the other eight.
bool starts_late(Wide block) { return (block.x & 2) != 0; }

uint scale_bits(uint first_word, bool late) { return late ? first_word >> 16 : first_word & 0xFFFF; }
// Quad i has its codes in the words i and i + 1.
uint quad_codes(uint word, uint next_word, bool late) { return late ? next_word : word >> 16 | next_word << 16; }

vec4 load_block_quad(Wide block, uint quad) {
  InputWords words = InputWords(first_word_of(block));
  const bool late = starts_late(block);
  const uint codes = quad_codes(words.at[quad], words.at[quad + 1], late);
  return centred_codes(codes ^ 0x80808080u, 128) * unpack_pair(scale_bits(words.at[0], late)).x;
}

void store_block(Wide block, vec4 values[block_quads]) {
  // Compared as integers, NaN is the largest magnitude.
  uvec4 magnitudes = uvec4(0);
  [[unroll]] for (uint i = 0; i < block_quads; ++i) magnitudes = max(magnitudes, floatBitsToUint(values[i]) & 0x7FFFFFFFu);
  const uint largest = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
  const bool finite = largest < 0x7F800000u;
  const float scale = uintBitsToFloat(largest) / 127;
  const float inverse = scale > 1e-30 ? 1 / scale : 0;

  // The nine words of a block that starts late.
  uint parts[block_quads + 1];
  parts[0] = (finite ? pack_halves(vec4(scale)).x : 0x7E00u) << 16;
  [[unroll]] for (uint i = 0; i < block_quads; ++i) {
    const uvec4 codes = (uvec4(ivec4(round(values[i] * inverse))) & 0xFF) << uvec4(0, 8, 16, 24);
    parts[i + 1] = finite ? codes.x | codes.y | codes.z | codes.w : 0;
  }

  Words words = Words(first_word_of(block));
  const bool late = starts_late(block);
  [[unroll]] for (uint i = 0; i < block_quads; ++i) words.at[late ? i + 1 : i] = quad_codes(parts[i], parts[i + 1], late);
  const uint shared_word = late ? 0 : block_quads;
  atomicAnd(words.at[shared_word], late ? 0xFFFFu : 0xFFFF0000u);
  atomicOr(words.at[shared_word], late ? parts[0] : parts[block_quads] >> 16);
}
