// Where a position of a slot lies in a cache. Both must be inside it.

// The page may still lie outside the pool.
uint page_of(Paging paging, uint slot, uint position) {
  return given(paging.table) ? InputWords(row_of(paging.table, slot)).at[position >> paging.page_shift] : slot;
}

Wide row_in_page(View cache, Paging paging, uint page, uint position, uint head) {
  return row_of(cache, page, position & ((1u << paging.page_shift) - 1), head);
}
