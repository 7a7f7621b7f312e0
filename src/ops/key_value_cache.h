// What the operators on a KV cache share: its types, and the page table that says where a token lies.
#pragma once

#include "ops/checker.h"

namespace gatefuse {

inline constexpr int smallest_page_tokens = 16;

// A cache holds floats, or Q8_0 if its heads are whole blocks.
//
// Without a page table it is [slots, capacity, kv_heads, size], and a sequence's tokens lie in its slot.
//
// With one, it is a pool [pages, page_tokens, kv_heads, size], where page_tokens is a power of two from 16
// on. The table is i32 [slots, width], the capacity is width page_tokens, and position p of a slot lies at
// [page_table[slot, p / page_tokens], p % page_tokens]. Slots may share pages.
struct CacheShape {
  int64_t slots = 0;
  int64_t capacity = 0;
};
CacheShape cache_shape(const Tensor& cache, const Tensor& page_table);

void check_cache(Checker& checker, const char* name, const Tensor& cache, Checker::Shape shape);
// The table is optional.
void check_page_table(Checker& checker, const Tensor& page_table, const Tensor& cache,
                      const char* cache_name = "k_cache");

}  // namespace gatefuse
