#include "ops/latent_attention.h"

namespace gatefuse {

void LatentAttention::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.floats("q", q, {any, any, any});
  check_head_size(checker, "q", q, latent_size_step, max_latent_size);
  checker.floats("q_rotary", q_rotary, {q.shape[0], q.shape[1], any});
  check_head_size(checker, "q_rotary", q_rotary, latent_size_step, max_rotary_size);
  check_cache(checker, "cache", cache, {any, any, 1, q.columns() + q_rotary.columns()});
  const int block = type_info(cache.type).block_values;
  checker.require(q.columns() % block == 0, "q", "expected a latent size that is a multiple of ", cache.type,
                  "'s block size ", block, ", got ", q.columns());
  check_page_table(checker, page_table, cache, "cache");
  checker.typed("query_starts", query_starts, Type::i32, {any});
  checker.typed("key_lengths", key_lengths, Type::i32, {query_starts.shape[0]});
  checker.typed("slots", slots, Type::i32, {query_starts.shape[0]});
  options.check(checker);
  checker.floats("out", out, {q.shape[0], q.shape[1], q.shape[2]});
  checker.writes(out);
}

}  // namespace gatefuse
