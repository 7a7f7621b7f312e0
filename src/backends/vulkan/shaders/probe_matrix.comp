// A subgroup does probe_products products of matrices in each round.
#version 450
#include "matrix_extensions.glsl"
#include "probe.glsl"

#include "matrices.glsl"

shared uvec4 operands[threads];

void main() {
  operands[thread_index()] = noise(own_index()) & 0x8FFF8FFFu | 0x30003000u;
  barrier();
  LeftMatrix left;
  RightMatrix right;
  coopMatLoad(left, operands, 0, 2, by_rows);
  coopMatLoad(right, operands, 32, 2, by_columns);
  SumMatrix sums[probe_products];
  [[unroll]] for (uint i = 0; i < probe_products; ++i) sums[i] = SumMatrix(i);
  for (uint round = 0; round < arguments.count; ++round) {
    [[unroll]] for (uint i = 0; i < probe_products; ++i) sums[i] = coopMatMulAdd(left, right, sums[i]);
  }
  [[unroll]] for (uint i = 1; i < probe_products; ++i) sums[0] = sums[0] + sums[i];
  float total = 0;
  for (int i = 0; i < sums[0].length(); ++i) total += sums[0][i];
  keep(noise(floatBitsToUint(total)));
}
