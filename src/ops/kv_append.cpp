#include "ops/kv_append.h"

namespace gatefuse {

void KvAppend::check(Checker& checker) const {
  checker.floats("k_cache", k_cache, {Checker::any, Checker::any, Checker::any, Checker::any});
  const int64_t heads = k_cache.shape[2];
  const int64_t size = k_cache.columns();
  checker.floats("v_cache", v_cache, {k_cache.shape[0], k_cache.shape[1], heads, size});
  checker.floats("k", k, {Checker::any, heads, size});
  const int64_t tokens = k.shape[0];
  checker.floats("v", v, {tokens, heads, size});
  checker.ids("slots", slots, {tokens});
  checker.ids("positions", positions, {tokens});
  checker.writes(k_cache);
  checker.writes(v_cache);
}

}  // namespace gatefuse
