// The scores of select_blocks. Each token has `splits` workgroups, and those of the first token of a run in one
// sequence work for the whole run. A thread takes one block at a time.
#version 450
#define ARGUMENTS SelectionArguments
#include "sparse.glsl"

layout(constant_id = 3) const uint heads = 4;
layout(constant_id = 4) const uint quads = 32;  // of a head
layout(constant_id = 5) const uint run_tokens = 4;
const uint rows = run_tokens * heads;

shared vec4 queries[quads * rows];

void main() {
  const uint first_row = group_index() / arguments.splits;
  const uint leader = arguments.first_token + first_row;
  const uint slot = slot_of(leader);
  if (first_row % run_tokens != 0 && slot_of(leader - 1) == slot) return;
  const uint room = min(run_tokens - first_row % run_tokens, arguments.tokens - first_row);
  uint tokens = 0;
  uint blocks = 0;
  for (; tokens < room && slot_of(leader + tokens) == slot; ++tokens) blocks = max(blocks, whole_blocks(leader + tokens));
  const uint first_block = group_index() % arguments.splits * threads;
  if (blocks <= arguments.top_k || first_block >= blocks) return;

  for (uint index = thread_index(); index < rows * quads; index += threads) {
    const uint row = index / quads;
    const Wide source = row_of(arguments.q, leader + min(row / heads, tokens - 1), row % heads);
    queries[index % quads * rows + row] = load_quad(arguments.q, source, index % quads);
  }
  barrier();
  for (uint block = first_block + thread_index(); block < blocks; block += arguments.splits * threads) {
    const Wide key = cached_row(arguments.keys, slot, (block + 1) * arguments.queries.block_tokens - 1, 0);
    float sums[rows];
    [[unroll]] for (uint row = 0; row < rows; ++row) sums[row] = 0;
    for (uint quad = hidden_zero; quad < quads; ++quad) {
      const vec4 k = cached_quad(arguments.keys, key, quad, false);
      [[unroll]] for (uint row = 0; row < rows; ++row) {
        const vec4 q = queries[quad * rows + row];
        sums[row] = fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, sums[row]))));
      }
    }
    [[unroll]] for (uint token = 0; token < run_tokens; ++token) {
      precise float score = 0;
      // By the bits, since a device may do anything with NaN in a comparison.
      [[unroll]] for (uint head = 0; head < heads; ++head) {
        const uint bits = floatBitsToUint(sums[token * heads + head]);
        score += uintBitsToFloat(bits <= 0x7F800000u ? bits : 0);
      }
      if (token < tokens) Words(advance(arguments.scores, Wide(arguments.score_bytes, 0), first_row + token)).at[block] = floatBitsToUint(score);
    }
  }
}
