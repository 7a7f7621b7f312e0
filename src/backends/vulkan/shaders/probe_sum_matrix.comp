// Stores 1 if each lane of one subgroup holds the same elements of a matrix of sums as of a left operand.
#version 450
#include "matrix_extensions.glsl"
#define ARGUMENTS ProbeArguments
#include "common.glsl"

#include "values.glsl"
#include "matrices.glsl"

shared uvec4 halves[matrix_m * matrix_k / 8];
shared uvec4 floats[matrix_m * matrix_n / 4];

void main() {
  for (uint quad = thread_index(); quad < matrix_m * matrix_n / 4; quad += threads) {
    const vec4 numbers = 4 * quad + vec4(0, 1, 2, 3);
    floats[quad] = floatBitsToUint(numbers);
    for (uint i = 0; i < 2; ++i) halves[quad / 2][quad % 2 * 2 + i] = pack_halves(numbers)[i];
  }
  barrier();
  LeftMatrix left;
  SumMatrix sums;
  coopMatLoad(left, halves, 0, matrix_k / 8, by_rows);
  coopMatLoad(sums, floats, 0, matrix_n / 4, by_rows);
  bool agrees = left.length() == sums.length();
  for (int i = 0; agrees && i < sums.length(); ++i) agrees = float(left[i]) == sums[i];
  agrees = subgroupAll(agrees);
  if (subgroupElect()) Words(arguments.data).at[0] = uint(agrees);
}
