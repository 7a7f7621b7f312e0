#pragma once

#include "ops/attention.h"
#include "ops/key_value_cache.h"

namespace gatefuse {

inline constexpr int max_latent_size = 512;
inline constexpr int max_rotary_size = 64;
inline constexpr int latent_size_step = 8;  // of both

// Multi-head latent attention (MLA), with the heads' keys and values left folded in the latent. A row of the
// cache is a token's latent and then its rotated part. The whole row is the key of every head, and the latent
// is the value. Sequences, pages and unseen rows are as in CachedAttention.
struct LatentAttention {
  static constexpr const char* name = "latent_attention";
  Tensor q;             // floats [T, heads, latent size]
  Tensor q_rotary;      // floats [T, heads, rotary size]
  Tensor cache;         // as key_value_cache.h says, with one head of both sizes together
  Tensor query_starts;  // i32 [S]
  Tensor key_lengths;   // i32 [S], with the keys of this call's queries
  Tensor slots;         // i32 [S]
  Tensor page_table;    // optional
  Tensor out;           // floats, shaped as q
  AttentionOptions options;
  bool settled = false;  // as in CachedAttention

  // The two parts of the cache's rows.
  Tensor latents() const { return cache.slice(3, 0, q.columns()); }
  Tensor rotary_keys() const { return cache.slice(3, q.columns(), q_rotary.columns()); }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q);
    GATEFUSE_FIELD(q_rotary);
    GATEFUSE_FIELD(cache, Field::cache);
    GATEFUSE_FIELD(query_starts);
    GATEFUSE_FIELD(key_lengths);
    GATEFUSE_FIELD(slots);
    GATEFUSE_FIELD(page_table, Field::optional);
    options.fields(visit);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
