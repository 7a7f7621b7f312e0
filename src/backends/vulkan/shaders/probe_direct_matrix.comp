// Stores 1 if each lane of one subgroup holds those elements of a matrix that direct_matrix.comp gives it.
#version 450
#include "matrix_extensions.glsl"
#define ARGUMENTS ProbeArguments
#include "common.glsl"

#include "values.glsl"
#include "matrices.glsl"

const uint row_lanes = threads / matrix_n;
const uint row_entries = matrix_k / 8;
shared uvec4 numbers[matrix_n * row_entries];

void main() {
  for (uint pair = thread_index(); pair < matrix_n * matrix_k / 2; pair += threads) {
    numbers[pair / 4][pair % 4] = pack_halves(vec4(2 * pair, 2 * pair + 1, 0, 0)).x;
  }
  barrier();
  RightMatrix weights;
  coopMatLoad(weights, numbers, 0, row_entries, by_columns);
  const uint first = gl_SubgroupInvocationID / row_lanes * matrix_k + gl_SubgroupInvocationID % row_lanes * 2;
  bool agrees = weights.length() == matrix_k / row_lanes;
  for (int i = 0; i < weights.length(); ++i) agrees = agrees && uint(weights[i]) == first + i / 2 * 2 * row_lanes + i % 2;
  agrees = subgroupAll(agrees);
  if (subgroupElect()) Words(arguments.data).at[0] = uint(agrees);
}
