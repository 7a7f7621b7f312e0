// What the shaders of block-sparse attention share: the QueryList of ops/sparse_attention.h, and the cache.
#include "common.glsl"
#include "values.glsl"

#include "cache_blocks.glsl"
#include "paging.glsl"

layout(constant_id = 2) const bool in_blocks = false;  // the cache is Q8_0, and not F16

uint slot_of(uint token) { return InputWords(arguments.queries.slots).at[token]; }

uint length_of(uint token) {
  const uint position = InputWords(arguments.queries.positions).at[token];
  const bool exists = slot_of(token) < arguments.queries.paging.slot_count && position < arguments.queries.paging.capacity;
  return exists ? position + 1 : 0;
}

uint whole_blocks(uint token) { return length_of(token) / arguments.queries.block_tokens; }

Wide cached_row(View cache, uint slot, uint position, uint head) {
  const uint page = page_of(arguments.queries.paging, slot, position);
  return row_in_page(cache, arguments.queries.paging, page < arguments.queries.paging.pool_pages ? page : 0, position, head);
}

// `aligned` promises 8 bytes.
vec4 cached_quad(View cache, Wide row, uint quad, bool aligned) {
  if (in_blocks) return load_block_quad(block_in(row, quad / block_quads), quad % block_quads);
  return unpack_halves(aligned ? Pairs(row).at[quad] : load_packed(cache, row, quad).xy);
}
