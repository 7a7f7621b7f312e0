#pragma once

#include "ops/checker.h"

namespace gatefuse {

inline constexpr int max_experts = 4096;
inline constexpr int max_top_k = 64;

enum class Score : int32_t { softmax = 0, sigmoid = 1 };
constexpr auto names_of(Score /*any*/) { return std::array{"softmax", "sigmoid"}; }

// 1. A logit that is NaN or -inf counts as -65504, and +inf as 65504.
// 2. The f32 scores are the softmax over all experts, or the logistic function of each logit.
// 3. Experts are ranked by score + bias. With groups > 1, only the top_groups groups whose two best
//    members sum highest take part. A tie goes to the lower id. The ids are always distinct and valid.
// 4. The weights are the scores without the bias; if normalize, over max(their sum, 2^-14); times scale.
struct Routing {
  int top_k = 0;
  bool normalize = true;
  Score score = Score::softmax;
  Tensor bias;  // optional floats [E]
  int groups = 1;
  int top_groups = 1;
  float scale = 1;

  void check(Checker& checker, int64_t experts) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(top_k, Field::required);
    GATEFUSE_FIELD_AS(unnormalized, normalize, Field::negated_in_c, "normalize");
    GATEFUSE_FIELD(score);
    GATEFUSE_FIELD_AS(selection_bias, bias, Field::optional, "bias");
    GATEFUSE_FIELD(groups);
    GATEFUSE_FIELD(top_groups);
    GATEFUSE_FIELD(scale);
  }
};

struct Route {
  static constexpr const char* name = "route";
  Tensor logits;  // floats [T, E]
  Routing routing;
  Tensor ids;      // i32 [T, k], best first
  Tensor weights;  // f32 [T, k]

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(logits);
    routing.fields(visit);
    GATEFUSE_FIELD(ids, Field::output);
    GATEFUSE_FIELD(weights, Field::output);
  }
};

}  // namespace gatefuse
