// A dense matmul of a few rows of f32, such as a router's, with nothing after it. So few rows fill a GPU only if
// a whole workgroup shares the columns of one or a few, and then the time is one wait for memory.
#version 450
#define ARGUMENTS MatmulArguments
#include "common.glsl"
#include "values.glsl"

layout(constant_id = 2) const uint group_rows = 1;
layout(constant_id = 3) const uint group_tokens = 1;

const uint batch = 2;  // quads of a row in flight
const uint token_sums = group_rows + 1;  // the last is of its squares
const uint most_subgroups = threads / 4;
shared float subgroup_sums[group_tokens * token_sums * most_subgroups];

vec4 quad_at(Wide row, uint quad) { return uintBitsToFloat(InputQuads(row).at[quad]); }

float total_of(uint index) {
  float total = 0;
  [[dont_unroll]] for (uint i = 0; i < gl_NumSubgroups; ++i) total += subgroup_sums[index * most_subgroups + i];
  return total;
}

void main() {
  const uint first_row = group_index() % arguments.row_blocks * group_rows;
  const uint first_token = group_index() / arguments.row_blocks * group_tokens;
  const uint quads = arguments.x.columns / 4;
  const bool weighted = given(arguments.norm_weight);
  float sums[group_tokens * token_sums];
  [[unroll]] for (uint i = 0; i < group_tokens * token_sums; ++i) sums[i] = 0;
  [[dont_unroll]] for (uint first = thread_index(); first < quads; first += batch * threads) {
    [[unroll]] for (uint turn = 0; turn < batch; ++turn) {
      const uint quad = min(first + turn * threads, quads - 1);
      vec4 weights[group_rows];
      [[unroll]] for (uint i = 0; i < group_rows; ++i) {
        weights[i] = quad_at(row_of(arguments.first, 0, min(first_row + i, arguments.result.columns - 1)), quad);
      }
      // Without a branch, all loads are in flight at once.
      const vec4 norm_weight = quad_at(weighted ? arguments.norm_weight.data : arguments.x.data, quad);
      [[unroll]] for (uint token = 0; token < group_tokens; ++token) {
        vec4 x = quad_at(row_of(arguments.x, min(first_token + token, arguments.slots.tokens - 1)), quad);
        x = first + turn * threads < quads ? x : vec4(0);
        sums[token * token_sums + group_rows] += dot(x, x);
        x *= weighted ? norm_weight : vec4(1);
        [[unroll]] for (uint i = 0; i < group_rows; ++i) sums[token * token_sums + i] += dot(x, weights[i]);
      }
    }
  }
  [[unroll]] for (uint i = 0; i < group_tokens * token_sums; ++i) {
    const float sum = subgroupAdd(sums[i]);
    if (subgroupElect()) subgroup_sums[i * most_subgroups + gl_SubgroupID] = sum;
  }
  barrier();
  const uint token = thread_index() / group_rows;
  const uint row = thread_index() % group_rows;
  if (token >= group_tokens || first_token + token >= arguments.slots.tokens || first_row + row >= arguments.result.columns) return;
  const float factor = weighted ? inversesqrt(total_of(token * token_sums + group_rows) / arguments.x.columns + arguments.eps) : 1;
  Words(row_of(arguments.result, first_token + token)).at[first_row + row] = floatBitsToUint(total_of(token * token_sums + row) * factor);
}
