// A thread does probe_round dot products of four bytes in each round.
#version 450
#extension GL_EXT_integer_dot_product : require
#include "probe.glsl"

void main() {
  ivec4 first = ivec4(noise(own_index()));
  ivec4 second = ivec4(noise(~own_index()));
  for (uint round = 0; round < arguments.count; ++round) {
    [[unroll]] for (uint i = 0; i < probe_round / 2; ++i) {
      first[i % 4] += dotPacked4x8EXT(first[i % 4], 0x35A7C361);
      second[i % 4] += dotPacked4x8EXT(second[i % 4], 0x35A7C361);
    }
  }
  keep(uvec4(first ^ second));
}
