#include "ops/sample.h"

#include <algorithm>

#include "ops/sample_rules.h"

namespace gatefuse {

void Sample::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.typed("logits", logits, Type::f32, {any, any});
  const int64_t rows = logits.shape[0];
  const int64_t vocabulary = logits.columns();
  checker.require(vocabulary != 0, "logits", "expected at least one in a row, got ", logits);
  checker.require(vocabulary <= sampling::largest_vocabulary, "logits", "expected at most ",
                  sampling::largest_vocabulary, " in a row, got ", logits);
  checker.typed("tokens", tokens, Type::i32, {rows});
  checker.writes(tokens);

  const auto setting = [&](const char* argument, const Tensor& values, Type type) {
    if (values) checker.typed(argument, values, type, {rows});
  };
  setting("temperatures", temperatures, Type::f32);
  setting("top_k", top_k, Type::i32);
  setting("top_p", top_p, Type::f32);
  setting("min_p", min_p, Type::f32);
  setting("seeds", seeds, Type::i64);
  setting("positions", positions, Type::i32);

  if (bias || bias_rows) {
    checker.typed("bias", bias, Type::f32, {any, vocabulary});
    checker.typed("bias_rows", bias_rows, Type::i32, {rows});
  }
  if (mask || mask_rows) {
    checker.typed("mask", mask, Type::i32, {any, divide_up(vocabulary, 32)});
    checker.typed("mask_rows", mask_rows, Type::i32, {rows});
  }
  if (counts || count_rows || penalties) {
    checker.typed("counts", counts, Type::i32, {any, vocabulary});
    checker.typed("count_rows", count_rows, Type::i32, {rows});
    checker.typed("penalties", penalties, Type::f32, {rows, 3});
    if (rows != 0) checker.writes(counts);
  }
  if (drafts || depths) {
    checker.typed("drafts", drafts, Type::i32, {rows});
    checker.typed("depths", depths, Type::i32, {rows});
    if (!counts) checker.absent_without("counts", "drafts", drafts);
  }

  setting("log_probabilities", log_probabilities, Type::f32);
  if (log_probabilities) checker.writes(log_probabilities);
  if (!top_tokens && !top_log_probabilities) return;
  checker.typed("top_tokens", top_tokens, Type::i32, {rows, any});
  const int64_t most = std::min<int64_t>(vocabulary, most_top_tokens);
  checker.require(top_tokens.columns() <= most, "top_tokens", "expected at most ", most, " in a row, got ",
                  top_tokens);
  checker.typed("top_log_probabilities", top_log_probabilities, Type::f32, {rows, top_tokens.columns()});
  checker.writes(top_tokens);
  checker.writes(top_log_probabilities);
}

}  // namespace gatefuse
