#pragma once

#include "ops/attention.h"
#include "ops/key_value_cache.h"

namespace gatefuse {

// Causal attention of several sequences over a cache, with each one's last query at its last key.
//
// A sequence's queries run from its start to the next one's, or to T. A start counts as at least the one
// before it, and as 0 to T. Tokens before the first start give zeros. So does a sequence whose slot or length
// lies outside the cache, and it reads nothing.
//
// Keys and values that no query sees may hold anything, NaN included, and so may their entries in the page
// table. A key that is seen and whose page lies outside the pool is read from page 0.
struct CachedAttention {
  static constexpr const char* name = "cached_attention";
  Tensor q;             // floats [T, heads, size]
  Tensor k_cache;       // as key_value_cache.h says
  Tensor v_cache;       // as k_cache, with a size of its own
  Tensor query_starts;  // i32 [S]
  Tensor key_lengths;   // i32 [S], with the keys of this call's queries
  Tensor slots;         // i32 [S]
  Tensor sinks;         // optional floats [heads]: one more logit in the denominator, which is not scaled
  Tensor out;           // floats [T, heads, the values' size]
  int64_t window = 0;   // how many keys a query sees, its own included; 0 for all
  AttentionOptions options;

  // No operation that may still run writes the starts, lengths or slots, or the caches before the queries'
  // rows.
  bool settled = false;
  // Optional f32, shaped as out, which is then f32 too and gets the factor logistic(gate).
  Tensor gate;
  Tensor page_table;  // optional; `settled` covers it too

  bool is_fused() const { return static_cast<bool>(gate); }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q);
    GATEFUSE_FIELD(k_cache, Field::cache);
    GATEFUSE_FIELD(v_cache, Field::cache);
    GATEFUSE_FIELD(query_starts);
    GATEFUSE_FIELD(key_lengths);
    GATEFUSE_FIELD(slots);
    GATEFUSE_FIELD(sinks, Field::optional);
    GATEFUSE_FIELD(page_table, Field::optional);
    GATEFUSE_FIELD(gate, Field::optional);
    GATEFUSE_FIELD(window, Field::optional);
    options.fields(visit);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
