// What the shaders that measure a device's limits share.
#define ARGUMENTS ProbeArguments
#include "common.glsl"

uint own_index() { return group_index() * threads + thread_index(); }

// Zeros would draw less power than real data, and so run faster.
uvec4 noise(uint seed) {
  const uvec4 mixed = (4 * seed + uvec4(1, 2, 3, 4)) * 0x9E3779B1u;
  return (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
}

// Makes a result needed, without the cost of storing it.
void keep(uvec4 result) {
  if (result == uvec4(1, 2, 3, 4)) Quads(arguments.data).at[0] = result;
}
