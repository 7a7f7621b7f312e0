// transposed_matmul. A workgroup takes four runs of one slot's result. Sixteen threads share out the rows of
// each run, and add up their sums through shared memory.
#version 450
#define ARGUMENTS TransposedArguments
#include "common.glsl"
#include "values.glsl"

#include "decoder.glsl"

shared vec4 partial[threads * 8];

void main() {
  const uint slot = group_index() / arguments.row_blocks;
  const uint token = slot / arguments.top_k;
  const uint choice = slot % arguments.top_k;
  const uint first_run = group_index() % arguments.row_blocks * 4;
  const uint expert = given(arguments.ids) ? load_index(arguments.ids, row_of(arguments.ids, token), choice) : 0;
  const bool exists = expert < arguments.experts;
  const uint columns = arguments.weight.columns;
  const uint run = first_run + thread_index() % 4;

  vec4 sums[8];
  [[unroll]] for (uint i = 0; i < 8; ++i) sums[i] = vec4(0);
  const uint rows = exists && run * run_values < columns ? arguments.x.columns : 0;
  [[dont_unroll]] for (uint row = thread_index() / 4; row < rows; row += threads / 4) {
    const Run decoded = unpack_run(fetch_run(row_of(arguments.weight, expert, row), arguments.row_bytes, run), columns, run);
    const float value = load_value(arguments.x, row_of(arguments.x, token, choice), row);
    [[unroll]] for (uint i = 0; i < 8; ++i) sums[i] += value * decoded_quad(decoded, i);
  }
  [[unroll]] for (uint i = 0; i < 8; ++i) partial[thread_index() * 8 + i] = sums[i];
  barrier();

  const uint quad = first_run * 8 + thread_index();
  if (thread_index() >= 32 || quad * 4 >= columns) return;
  vec4 total = vec4(0);
  for (uint part = 0; part < threads / 4; ++part) total += partial[part * 32 + thread_index()];
  if (exists && given(arguments.scales)) total *= load_value(arguments.scales, arguments.scales.data, expert);
  store_quad(arguments.result, row_of(arguments.result, token, choice), quad, total);
}
