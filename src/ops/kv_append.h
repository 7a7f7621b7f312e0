#pragma once

#include "ops/key_value_cache.h"

namespace gatefuse {

// Puts k[t] and v[t] at positions[t] of slots[t], rounded to the cache's type. A token whose
// place or page lies outside the cache writes nothing. Tokens that share a place leave a mixture of their
// values.
struct KvAppend {
  static constexpr const char* name = "kv_append";
  Tensor k_cache;  // as key_value_cache.h says
  Tensor v_cache;  // of the same shape, but for a size of its own
  Tensor k;        // floats [T, kv_heads, size]
  Tensor v;
  Tensor slots;  // ids [T]
  Tensor positions;
  Tensor page_table;  // optional

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(k_cache, Field::cache | Field::updated);
    GATEFUSE_FIELD(v_cache, Field::cache | Field::updated);
    GATEFUSE_FIELD(k);
    GATEFUSE_FIELD(v);
    GATEFUSE_FIELD(slots);
    GATEFUSE_FIELD(positions);
    GATEFUSE_FIELD(page_table, Field::optional);
  }
};

}  // namespace gatefuse
