#pragma once

#include "ops/checker.h"

namespace gatefuse {

// k_cache[slots[t], positions[t]] = k[t], rounded to the cache's type, and the same for v. A token whose
// place lies outside the cache writes nothing. Tokens that share a place leave a mixture of their values.
struct KvAppend {
  static constexpr const char* name = "kv_append";
  Tensor k_cache;  // floats [slots, capacity, kv_heads, size]
  Tensor v_cache;  // floats of the same shape
  Tensor k;        // floats [T, kv_heads, size]
  Tensor v;
  Tensor slots;  // ids [T]
  Tensor positions;

  void check(Checker& checker) const;
};

}  // namespace gatefuse
