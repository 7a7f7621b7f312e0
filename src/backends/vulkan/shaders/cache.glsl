// Where a token's heads go in a cache of keys or values.

// Not given if the token has no place.
Wide cache_row(View cache, CachePlaces places, uint token, uint head) {
  const uint slot = load_index(places.slots, places.slots.data, token);
  const uint position = load_index(places.positions, places.positions.data, token);
  return slot < places.slot_count && position < places.capacity ? row_of(cache, slot, position, head) : Wide(0);
}
