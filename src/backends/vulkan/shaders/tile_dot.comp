// The tile kernel's main loop on packed 8-bit dot products, for quantized weights and form_bytes.
#version 450
#extension GL_EXT_integer_dot_product : require
#include "tile_start.glsl"

const uint step_runs = 2;
const uint run_quads = 3;
#include "tile_registers.glsl"

void stage_weights(Run run, uint row, uint place) {
  const uint entry = row_entry(row) + place * run_quads;
  // code - zero, as signed bytes. The sum stays within each byte.
  [[unroll]] for (uint i = 0; i < 2; ++i) scratch[entry + i] = (run.codes[i] + (128 - code_zero) * 0x01010101u) ^ 0x80808080u;
  scratch[entry + 2] = floatBitsToUint(vec4(run.scale, run.minimum));
}

int add_products(int sum, uvec4 first, uvec4 second) {
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += dotPacked4x8EXT(int(first[i]), int(second[i]));
  return sum;
}

void accumulate(uint count) {
  [[dont_unroll]] for (uint start = 0; start < token_quads; start += run_quads) {
    uvec4 weights[4][run_quads];
    [[unroll]] for (uint row = 0; row < 4; ++row) {
      [[unroll]] for (uint i = 0; i < run_quads; ++i) weights[row][i] = scratch[own_row_entry(row) + start + i];
    }
    [[unroll]] for (uint i = 0; i < thread_tokens; ++i) {
      const uint entry = first_token_entry + own_token(i) * pitch + start;
      const uvec4 low = scratch[entry];
      const uvec4 high = scratch[entry + 1];
      const vec4 x = uintBitsToFloat(scratch[entry + 2]);
      [[unroll]] for (uint row = 0; row < 4; ++row) {
        const vec4 scales = uintBitsToFloat(weights[row][2]);
        const int first = add_products(0, weights[row][0], low);
        const int second = add_products(split_scales ? 0 : first, weights[row][1], high);
        precise float scaled = scales.y * float(second);
        if (split_scales) scaled = fma(scales.x, float(first), scaled);
        if (has_minimum && split_scales) scaled = fma(-scales.w, x.z, fma(-scales.z, x.y, scaled));
        if (has_minimum && !split_scales) scaled = fma(-scales.z, x.y + x.z, scaled);
        precise float sum = fma(scaled, x.x, sums[i][row]);
        sums[i][row] = sum;
      }
    }
  }
}

#include "tile_main.glsl"
