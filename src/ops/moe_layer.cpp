#include "ops/moe_layer.h"

namespace gatefuse {

void MoeWeights::check(Checker& checker, bool is_cached) const {
  experts.check(checker);
  const int64_t hidden = experts.hidden_size();
  checker.packed("router", router, {Checker::any, hidden});
  const int64_t routed = router.shape[0];
  checker.require(is_cached || experts.first_expert + experts.count() <= routed, "router",
                  "expected a row for each of ", experts.first_expert + experts.count(), " experts, got ",
                  router);
  checker.optional_floats("router_bias", router_bias, {routed});
  routing.check(checker, routed);
  if (!shared.gate && !shared.up && !shared.down && !shared.router && !shared.gate_scale &&
      !shared.up_scale && !shared.down_scale)
    return;
  checker.packed("shared_gate", shared.gate, {Checker::any, hidden});
  checker.require(shared.gate.shape[0] > 0, "shared_gate", "expected at least one row, got ", shared.gate);
  checker.packed("shared_up", shared.up, {shared.gate.shape[0], hidden});
  checker.packed("shared_down", shared.down, {hidden, shared.gate.shape[0]});
  checker.optional_floats("shared_router", shared.router, {hidden});
  checker.optional_scales("shared_gate_scale", shared.gate_scale, 1);
  checker.optional_scales("shared_up_scale", shared.up_scale, 1);
  checker.optional_scales("shared_down_scale", shared.down_scale, 1);
}

bool MoeLayer::is_dense() const {
  const Routing& routing = weights.routing;
  return weights.router.shape[0] == 1 && weights.experts.count() == 1 && !weights.shared.gate &&
         routing.score == Score::softmax && routing.scale == 1 && !chosen_ids && !chosen_weights;
}

void MoeLayer::check(Checker& checker) const {
  weights.check(checker, is_cached());
  const int64_t hidden = weights.experts.hidden_size();
  checker.floats("x", x, {Checker::any, hidden});
  const int64_t tokens = x.shape[0];
  const int64_t top_k = weights.routing.top_k;
  check_slot_count(checker, "x", tokens, top_k);
  checker.floats("out", out, {tokens, hidden});
  checker.writes(out, &x);
  arithmetic.check(checker);
  checker.optional_floats("norm_weight", norm_weight, {hidden});
  checker.not_negative("eps", eps);
  checker.finite("residual_scale", residual_scale);
  if (chosen_ids) checker.typed("chosen_ids", chosen_ids, Type::i32, {tokens, top_k});
  if (chosen_weights) checker.typed("chosen_weights", chosen_weights, Type::f32, {tokens, top_k});
  checker.writes(chosen_ids);
  checker.writes(chosen_weights);
  if (is_cached()) checker.typed("places", cached.places, Type::i32, {tokens, top_k});
  const bool may_fold = is_block() && !is_cached() && same_view(out, x) && residual_scale == 1 &&
                        !chosen_ids && !chosen_weights;
  checker.require(may_fold || !weights.folds, "folds",
                  "expected them only in a plain block that works in place");
}

}  // namespace gatefuse
