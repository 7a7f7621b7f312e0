#include "ops/route.h"

#include <algorithm>

namespace gatefuse {

void Routing::check(Checker& checker, int64_t experts) const {
  checker.require(experts >= 1 && experts <= max_experts, "experts", "expected 1 to ", max_experts, ", got ",
                  experts);
  checker.require(score == Score::softmax || score == Score::sigmoid, "score",
                  "expected softmax (0) or sigmoid (1), got ", static_cast<int32_t>(score));
  checker.require(groups >= 1 && experts % groups == 0, "groups", "expected a divisor of the ", experts,
                  " experts, got ", groups);
  checker.require(top_groups >= 1 && top_groups <= groups, "top_groups", "expected 1 to ", groups, ", got ",
                  top_groups);
  const int64_t most = std::min<int64_t>(experts / groups * top_groups, max_top_k);
  checker.require(top_k >= 1 && top_k <= most, "top_k", "expected 1 to ", most, ", got ", top_k);
  checker.optional_floats("bias", bias, {experts});
  checker.finite("scale", scale);
}

void Route::check(Checker& checker) const {
  checker.floats("logits", logits, {Checker::any, Checker::any});
  routing.check(checker, logits.shape[1]);
  checker.typed("ids", ids, Type::i32, {logits.shape[0], routing.top_k});
  checker.typed("weights", weights, Type::f32, {logits.shape[0], routing.top_k});
  checker.writes(ids);
  checker.writes(weights);
}

}  // namespace gatefuse
