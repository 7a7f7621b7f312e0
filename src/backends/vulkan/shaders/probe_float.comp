// A thread does probe_round multiply-adds of f32 in each round.
#version 450
#include "probe.glsl"

void main() {
  vec4 first = unpackSnorm4x8(noise(own_index()).x);
  vec4 second = unpackSnorm4x8(noise(own_index()).y);
  for (uint round = 0; round < arguments.count; ++round) {
    [[unroll]] for (uint i = 0; i < probe_round / 8; ++i) {
      first = fma(first, first, vec4(-1.5));
      second = fma(second, second, vec4(-1.5));
    }
  }
  keep(floatBitsToUint(first + second));
}
