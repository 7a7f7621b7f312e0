// The interface between weight formats and shaders.
//
// A thread decodes a run of 32 values in two steps, so that other work can hide the loads. The include of
// the format NAME defines both:
//
//   void NAME_fetch(Block block, uint run, inout Fetched fetched)    says which bytes the run needs
//   void NAME_unpack(Fetched fetched, uint run, inout Run result)    turns them into codes and scales
//
// `run` counts within the block. What a format's C++ header states arrives as constants.

layout(constant_id = 8) const uint format = 0;
// 16, 4 or 1: what the address of every block is a multiple of, and so of every span of 16 bytes or more.
layout(constant_id = 9) const uint alignment = 1;
layout(constant_id = 10) const uint block_runs = 1;
layout(constant_id = 11) const uint block_bytes = 1;  // of a run, for a float format
layout(constant_id = 12) const uint code_zero = 0;
layout(constant_id = 13) const uint format_flags = 0;
// If not 0, a thread takes pairs of runs this far apart, which lie in the same bytes. It fetches only the first.
layout(constant_id = 19) const uint pair_distance = 0;
const bool quantized = (format_flags & 1) != 0;
const bool has_minimum = (format_flags & 2) != 0;
const bool split_scales = (format_flags & 4) != 0;  // the halves of a run have scales of their own
const bool wide_range = (format_flags & 8) != 0;
const uint fraction_bits = format_flags >> 4;

struct Block {
  Wide row;  // rounded down to 16 bytes
  uint start;
  uint row_end;
};

// Up to 32 bytes, as the aligned pieces that hold them. Few wide loads are much faster than many narrow ones.
struct Span {
  uvec4 first, second, third;
  uint lead;  // bytes before the span
};

struct Fetched {
  Span a, b, c, d, e;
};

// A quantized format gives codes, one to a byte, and for each half of the run a scale and a minimum:
// value = scale * (code - zero) - minimum. A float format gives values.
struct Run {
  uvec4 codes[2];
  vec2 scale;
  vec2 minimum;
  vec4 values[8];
};

// `bytes` is at most 32. A span of 2 bytes lies at an even offset. Every piece holds a byte of the row.
Span fetch(Block block, uint offset, uint bytes) {
  const uint start = block.start + offset;
  Span span = Span(uvec4(0), uvec4(0), uvec4(0), 0);
  if (bytes <= 2) {
    span.first.x = InputWords(block.row).at[start / 4];
    span.lead = start % 4;
  } else if (bytes <= 8) {
    // Words save choosing among the parts of a wider piece.
    const uint last = (start + bytes - 1) / 4;
    span.first.x = InputWords(block.row).at[start / 4];
    if (bytes > 4) span.first.y = InputWords(block.row).at[start / 4 + 1];
    span.first[bytes > 4 ? 2 : 1] = InputWords(block.row).at[last];
    span.lead = start % 4;
  } else if (alignment == 16 && bytes % 16 == 0) {
    span.first = InputQuads(block.row).at[start / 16];
    if (bytes > 16) span.second = InputQuads(block.row).at[start / 16 + 1];
  } else if (quantized && bytes == 32) {
    InputQuads pieces = InputQuads(advance(block.row, start & ~15u));
    span.first = pieces.at[0];
    span.second = pieces.at[1];
    span.third = pieces.at[start % 16 == 0 ? 1 : 2];
    span.lead = start % 16 & (alignment == 4 ? 12 : 15);
  } else {
    const uint last = (min(start + bytes, block.row_end) - 1) / 16;
    span.first = InputQuads(block.row).at[min(start / 16, last)];
    if (bytes > 16) span.second = InputQuads(block.row).at[min(start / 16 + 1, last)];
    span.third = InputQuads(block.row).at[last];
    if (bytes <= 16) span.second = span.third;
    span.lead = start % 16 & (alignment == 4 && bytes >= 16 ? 12 : 15);
  }
  return span;
}

// 16 of these 32 bytes.
uvec4 skip_lead(uvec4 first, uvec4 second, uint lead) {
  const bool two_words = (lead & 8) != 0;
  uvec4 words = two_words ? uvec4(first.zw, second.xy) : first;
  uvec2 rest = two_words ? second.zw : second.xy;
  const bool one_word = (lead & 4) != 0;
  words = one_word ? uvec4(words.yzw, rest.x) : words;
  const uvec4 following = uvec4(words.yzw, one_word ? rest.y : rest.x);
  const uint shift = lead % 4 * 8;
  return (words >> shift) + following * (2u << (31 - shift));
}

// Bytes 0 to 15 and 16 to 31 of a span. What follows its end is undefined.
uvec4 low_bytes(Span span) { return skip_lead(span.first, span.second, span.lead); }
uvec4 high_bytes(Span span) { return skip_lead(span.second, span.third, span.lead); }
// Of a span of 1 or 2 bytes.
uint short_field(Span span) { return span.first.x >> (span.lead * 8); }
float half_field(Span span) { return unpack_pair(short_field(span)).x; }

// In each byte, `width` bits from bit `from` on.
uvec4 field(uvec4 bytes, uint from, uint width) { return (bytes >> from) & (((1u << width) - 1) * 0x01010101u); }

// The low 16 bits, one to a byte.
uvec4 spread(uint bits) { return (((uvec4(bits) >> uvec4(0, 4, 8, 12)) & 15) * 0x00204081u) & 0x01010101u; }

// In each nibble, one of its bits. Work on nibbles treats eight codes at once, and that on bytes only four.
uvec4 nibble_bit(uvec4 nibbles, uint bit) { return (nibbles >> bit) & 0x11111111u; }

// In TableForm::bytes.
uvec4 codebook_entries(uvec4 indices) {
  InputWords table = InputWords(arguments.codebook);
  return uvec4(table.at[indices.x], table.at[indices.y], table.at[indices.z], table.at[indices.w]);
}

// The numbers of the levels of 16 values, from two entries of eight.
uvec4 level_numbers(uvec2 entries) { return (entries.xxyy >> uvec4(0, 4, 0, 4)) & 0x0F0F0F0Fu; }

// The zero plus or minus each magnitude, by the low 16 bits.
uvec4 with_signs(uvec4 magnitudes, uint bits) {
  return code_zero * 0x01010101u + magnitudes - 2 * (magnitudes & (spread(bits) * 255));
}

uvec4 bytes_of(uint word) { return (uvec4(word) >> uvec4(0, 8, 16, 24)) & 255; }

#include "format_list.glsl"

// The first or second run of a pair. Runs that share no bytes are paired with their neighbours.
uint run_of_pair(uint pair, uint second) { return pair_distance == 2 ? pair / 2 * 4 + pair % 2 + 2 * second : 2 * pair + second; }

// The host removes the other cases of these switches, so each must stay a single call.
Fetched fetch_run(Wide row, uint row_bytes, uint run) {
  const uint lead = alignment == 16 ? 0 : row.x & 15;
  const Block block = Block(Wide(row.x - lead, row.y), lead + run / block_runs * block_bytes, lead + row_bytes);
  Fetched fetched;
#define FETCH(index, name) case index: name##_fetch(block, run % block_runs, fetched); break;
  switch (format) { FOR_EACH_FORMAT(FETCH) }
  return fetched;
}

// Values past the end of a row are 0.
Run unpack_run(Fetched fetched, uint columns, uint run) {
  Run result;
  result.minimum = vec2(0);
#define UNPACK(index, name) case index: name##_unpack(fetched, run % block_runs, result); break;
  switch (format) { FOR_EACH_FORMAT(UNPACK) }
  if (!quantized && alignment != 16) {
    [[unroll]] for (uint quad = 0; quad < 8; ++quad) {
      const uvec4 column = run * run_values + quad * 4 + uvec4(0, 1, 2, 3);
      result.values[quad] = mix(vec4(0), result.values[quad], lessThan(column, uvec4(columns)));
    }
  }
  return result;
}

vec4 decoded_quad(Run run, uint quad) {
  if (!quantized) return run.values[quad];
  const vec4 scaled = run.scale[quad / 4] * centred_codes(run.codes[quad / 4][quad % 4], code_zero);
  return has_minimum ? scaled - run.minimum[quad / 4] : scaled;
}
