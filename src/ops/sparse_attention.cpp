#include "ops/sparse_attention.h"

#include <algorithm>

namespace gatefuse {
namespace {

constexpr int64_t any = Checker::any;

}  // namespace

QueryList BlockedQueries::list(const Tensor& cache) const {
  const CacheShape shape = cache_shape(cache, page_table);
  return {static_cast<const int32_t*>(slots.data), static_cast<const int32_t*>(positions.data),
          static_cast<uint32_t>(shape.slots), static_cast<uint32_t>(shape.capacity), block_tokens};
}

void BlockedQueries::check(Checker& checker, const Tensor& q, const Tensor& cache, int64_t kv_heads) const {
  const int64_t size = q.columns();
  checker.require(size > 0 && size <= largest_sparse_head && size % sparse_head_step == 0, "q",
                  "expected a head size that is a multiple of ", sparse_head_step, " up to ",
                  largest_sparse_head, ", got ", size);
  checker.require(!cache || cache.type == Type::f16 || cache.type == Type::q8_0, "k_cache",
                  "expected F16 or Q8_0, got ", cache.type);
  check_cache(checker, "k_cache", cache, {any, any, kv_heads, size});
  check_page_table(checker, page_table, cache);
  checker.typed("slots", slots, Type::i32, {q.shape[0]});
  checker.typed("positions", positions, Type::i32, {q.shape[0]});
  checker.require(block_tokens >= 1 && block_tokens <= most_block_tokens, "block_tokens", "expected 1 to ",
                  most_block_tokens, ", got ", block_tokens);
}

SelectBlocks::ScoreTable SelectBlocks::score_table(int64_t most_scores) const {
  const int64_t columns = cache_shape(k_cache, queries.page_table).capacity / queries.block_tokens + 1;
  return {columns, std::min(q.shape[0] * columns, std::max(most_scores, columns))};
}

void SelectBlocks::check(Checker& checker) const {
  checker.floats("q", q, {any, any, any});
  queries.check(checker, q, k_cache, 1);
  checker.require(q.shape[1] > 0 && q.shape[1] * q.columns() <= most_index_values, "q",
                  "expected heads with 1 to ", most_index_values, " values in all, got ", q);
  checker.require(top_k >= 1 && top_k < most_chosen_blocks, "top_k", "expected 1 to ", most_chosen_blocks - 1,
                  ", got ", top_k);
  checker.typed("blocks", blocks, Type::i32, {q.shape[0], top_k + 1});
  checker.writes(blocks);
}

void SparseAttention::check(Checker& checker) const {
  checker.floats("q", q, {any, any, any});
  queries.check(checker, q, k_cache, any);
  const int64_t kv_heads = k_cache.shape[2];
  checker.require(kv_heads > 0 && q.shape[1] % kv_heads == 0 && group() <= largest_sparse_group, "k_cache",
                  "expected a head count that divides the ", q.shape[1], " heads of q into groups of up to ",
                  largest_sparse_group, ", got ", kv_heads);
  checker.typed("v_cache", v_cache, k_cache.type,
                {k_cache.shape[0], k_cache.shape[1], kv_heads, q.columns()});
  checker.typed("blocks", blocks, Type::i32, {q.shape[0], any});
  checker.require(blocks.columns() >= 1 && blocks.columns() <= most_chosen_blocks, "blocks",
                  "expected lists of 1 to ", most_chosen_blocks, " entries, got ", blocks);
  checker.optional_floats("gate", gate, {q.shape[0], q.shape[1], q.shape[2]});
  checker.floats("out", out, {q.shape[0], q.shape[1], q.shape[2]});
  checker.writes(out);
  if (options.scale) checker.finite("scale", *options.scale);
}

}  // namespace gatefuse
