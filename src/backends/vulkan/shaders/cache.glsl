// Where a token's heads go in a cache of keys or values.
#include "cache_blocks.glsl"
#include "paging.glsl"

layout(constant_id = 2) const bool to_blocks = false;  // the cache is Q8_0

// Not given if the token has no place.
Wide cache_row(View cache, CachePlaces places, uint token, uint head) {
  const uint slot = load_index(places.slots, places.slots.data, token);
  const uint position = load_index(places.positions, places.positions.data, token);
  if (slot >= places.paging.slot_count || position >= places.paging.capacity) return Wide(0);
  const uint page = page_of(places.paging, slot, position);
  return page < places.paging.pool_pages ? row_in_page(cache, places.paging, page, position, head) : Wide(0);
}
