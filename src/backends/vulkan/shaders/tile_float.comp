// The tile kernel's main loop in f32, for any device.
#version 450
#include "tile_start.glsl"

const uint step_runs = 1;
const uint run_quads = 8;
#include "tile_registers.glsl"

void stage_weights(Run run, uint row, uint place) {
  [[unroll]] for (uint i = 0; i < run_quads; ++i) scratch[row_entry(row) + i] = floatBitsToUint(decoded_quad(run, i));
}

void accumulate(uint count) {
  [[dont_unroll]] for (uint quad = 0; quad < run_quads; ++quad) {
    mat4 weights;
    [[unroll]] for (uint i = 0; i < 4; ++i) weights[i] = uintBitsToFloat(scratch[own_row_entry(i) + quad]);
    weights = transpose(weights);
    [[unroll]] for (uint i = 0; i < thread_tokens; ++i) {
      const vec4 x = uintBitsToFloat(scratch[first_token_entry + own_token(i) * pitch + quad]);
      [[unroll]] for (uint j = 0; j < 4; ++j) sums[i] = fma(weights[j], vec4(x[j]), sums[i]);
    }
  }
}

#include "tile_main.glsl"
