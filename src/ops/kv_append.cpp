#include "ops/kv_append.h"

namespace gatefuse {

void KvAppend::check(Checker& checker) const {
  check_cache(checker, "k_cache", k_cache, {Checker::any, Checker::any, Checker::any, Checker::any});
  const int64_t heads = k_cache.shape[2];
  check_cache(checker, "v_cache", v_cache, {k_cache.shape[0], k_cache.shape[1], heads, Checker::any});
  checker.floats("k", k, {Checker::any, heads, k_cache.columns()});
  const int64_t tokens = k.shape[0];
  checker.floats("v", v, {tokens, heads, v_cache.columns()});
  checker.ids("slots", slots, {tokens});
  checker.ids("positions", positions, {tokens});
  check_page_table(checker, page_table, k_cache);
  checker.writes(k_cache);
  checker.writes(v_cache);
}

}  // namespace gatefuse
