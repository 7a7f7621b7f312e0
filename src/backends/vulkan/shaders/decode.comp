// Decodes rows of weights, all of them or those that ids pick. A thread decodes a run, and the workgroup
// passes the values through shared memory so that neighbouring threads write neighbouring bytes.
#version 450
#define ARGUMENTS DecodeArguments
#include "common.glsl"
#include "values.glsl"

#include "decoder.glsl"

shared uvec4 decoded[threads * 9];

// scale * codes for a subnormal scale, in integers, since a GPU may flush such numbers to 0.
uvec4 subnormal_products(uint scale_bits, vec4 codes) {
  const uvec4 units = scale_bits * uvec4(abs(codes));
  const uvec4 normal = floatBitsToUint(vec4(units)) - (149u << 23);
  return mix(normal, units, lessThan(units, uvec4(1u << 23))) | (floatBitsToUint(codes) & 0x80000000u);
}

// The row and the run of a thread.
uvec2 place_of(uint thread) {
  return uvec2(group_index() / arguments.row_blocks * (threads / arguments.lanes) + thread / arguments.lanes,
               group_index() % arguments.row_blocks * arguments.lanes + thread % arguments.lanes);
}

Wide nested_row(View view, uint row) {
  const uint outer = row / arguments.inner;
  return row_of(view, outer / arguments.middle, outer % arguments.middle, row % arguments.inner);
}

void main() {
  const uint columns = arguments.weight.columns;
  const bool gathers = given(arguments.ids);
  uvec2 place = place_of(thread_index());
  bool reads = place.x < arguments.rows && place.y * run_values < columns;
  if (reads && gathers) {
    place.x = load_index(arguments.ids, arguments.ids.data, place.x);
    reads = place.x < arguments.inner;
  }
  if (reads) {
    const Run run = unpack_run(fetch_run(nested_row(arguments.weight, place.x), arguments.row_bytes, place.y), columns, place.y);
    [[unroll]] for (uint i = 0; i < 8; ++i) {
      uvec4 bits = floatBitsToUint(decoded_quad(run, i));
      if (quantized && wide_range && floatBitsToUint(run.scale[i / 4]) < 1u << 23) {
        bits = subnormal_products(floatBitsToUint(run.scale[i / 4]), centred_codes(run.codes[i / 4][i % 4], code_zero));
      }
      decoded[thread_index() * 9 + i] = bits;
    }
  } else {
    for (uint i = 0; i < 8; ++i) decoded[thread_index() * 9 + i] = uvec4(0);
  }
  barrier();
  [[dont_unroll]] for (uint index = thread_index(); index < threads * 8; index += threads) {
    place = place_of(index / 8);
    const uint quad = place.y * 8 + index % 8;
    if (place.x >= arguments.rows || quad * 4 >= columns) continue;
    const Wide row = gathers ? row_of(arguments.result, 0, 0, place.x) : nested_row(arguments.result, place.x);
    store_quad(arguments.result, row, quad, uintBitsToFloat(decoded[index / 8 * 9 + index % 8]));
  }
}
