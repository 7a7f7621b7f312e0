#include "ops/key_value_cache.h"

#include <bit>

namespace gatefuse {

CacheShape cache_shape(const Tensor& cache, const Tensor& page_table) {
  if (!page_table) return {cache.shape[0], cache.shape[1]};
  return {page_table.shape[0], page_table.columns() * cache.shape[1]};
}

void check_cache(Checker& checker, const char* name, const Tensor& cache, Checker::Shape shape) {
  if (cache.type == Type::q8_0) return checker.packed(name, cache, shape);
  checker.floats(name, cache, shape);
}

void check_page_table(Checker& checker, const Tensor& page_table, const Tensor& cache,
                      const char* cache_name) {
  if (!page_table) return;
  checker.typed("page_table", page_table, Type::i32, {Checker::any, Checker::any});
  const int64_t page_tokens = cache.shape[1];
  checker.require(
      page_tokens >= smallest_page_tokens && std::has_single_bit(static_cast<uint64_t>(page_tokens)),
      cache_name, "expected pages whose tokens are a power of two from ", smallest_page_tokens, " on, got ",
      cache);
  checker.require(cache.shape[0] != 0, cache_name, "expected at least one page, got ", cache);
  checker.require(page_table.columns() <= INT32_MAX / 2 / page_tokens, "page_table",
                  "expected room for fewer than 2^30 tokens in a row, got ", page_table);
}

}  // namespace gatefuse
