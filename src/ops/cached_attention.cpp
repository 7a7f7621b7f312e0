#include "ops/cached_attention.h"

namespace gatefuse {

void CachedAttention::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.floats("q", q, {any, any, any});
  check_cache(checker, "k_cache", k_cache, {any, any, any, q.columns()});
  check_head_size(checker, "q", q);
  check_head_groups(checker, q, "k_cache", k_cache);
  options.check(checker);
  checker.typed("v_cache", v_cache, k_cache.type,
                {k_cache.shape[0], k_cache.shape[1], k_cache.shape[2], any});
  check_head_size(checker, "v_cache", v_cache);
  check_page_table(checker, page_table, k_cache);
  checker.typed("query_starts", query_starts, Type::i32, {any});
  checker.typed("key_lengths", key_lengths, Type::i32, {query_starts.shape[0]});
  checker.typed("slots", slots, Type::i32, {query_starts.shape[0]});
  checker.optional_floats("sinks", sinks, {q.shape[1]});
  checker.floats("out", out, {q.shape[0], q.shape[1], v_cache.columns()});
  checker.writes(out);
  checker.require(window >= 0, "window", "expected a count of keys, or 0 for all, got ", window);
  if (!gate) return;
  checker.typed("gate", gate, Type::f32, {q.shape[0], q.shape[1], v_cache.columns()});
  checker.require(out.type == Type::f32, "out", "expected F32 with a gate, got ", out);
}

}  // namespace gatefuse
