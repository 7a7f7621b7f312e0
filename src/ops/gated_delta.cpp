#include "ops/gated_delta.h"

namespace gatefuse {
namespace {

void check_fusion(Checker& checker, const GatedDelta& call) {
  const GatedDelta::Fusion& fusion = call.fusion;
  for (const auto& [argument, view] : {std::pair{"q", &call.q},
                                       {"k", &call.k},
                                       {"v", &call.v},
                                       {"decay", &call.decay},
                                       {"strength", &call.strength},
                                       {"out", &call.out}})
    checker.require(view->type == Type::f32, argument, "expected F32 with a convolution, got ", *view);
  checker.require(call.sequences.starts.shape[0] != 0, "starts", "expected a sequence");
  checker.floats("convolution", fusion.convolution, {call.channels(), Checker::any});
  const int64_t width = fusion.convolution.columns();
  checker.require(width >= 2 && width <= widest_convolution, "convolution", "expected a width from 2 to ",
                  widest_convolution, ", got ", fusion.convolution);
  checker.typed("past", fusion.past, Type::f32, {call.state.shape[0], width - 1, call.channels()});
  checker.floats("norm_weight", fusion.norm_weight, {call.v.columns()});
  checker.typed("gate", fusion.gate, Type::f32, {call.v.shape[0], call.v.shape[1], call.v.shape[2]});
  if (fusion.counters)
    checker.typed("counters", fusion.counters, Type::i32, {call.sequences.starts.shape[0] * call.q.shape[1]});
  if (call.out.empty()) return;
  checker.writes(fusion.past);
  checker.writes(fusion.counters);
}

}  // namespace

void GatedDelta::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.floats("q", q, {any, any, any});
  const int64_t tokens = q.shape[0];
  checker.floats("k", k, {tokens, q.shape[1], q.shape[2]});
  checker.floats("v", v, {tokens, any, any});
  const int64_t heads = v.shape[1];
  for (const auto& [argument, size] : {std::pair{"q", q.columns()}, std::pair{"v", v.columns()}}) {
    checker.require(size > 0 && size <= largest_delta_head && size % delta_head_step == 0, argument,
                    "expected a head size that is a multiple of ", delta_head_step, " up to ",
                    largest_delta_head, ", got ", size);
  }
  checker.require(q.shape[1] > 0 && heads % q.shape[1] == 0, "v", "expected a multiple of q's ", q.shape[1],
                  " heads, got ", heads);
  checker.floats("decay", decay, {tokens, heads});
  checker.floats("decay_bias", decay_bias, {heads});
  checker.floats("decay_scale", decay_scale, {heads});
  checker.floats("strength", strength, {tokens, heads});
  checker.typed("state", state, Type::f32, {any, heads, q.columns(), v.columns()});
  sequences.check(checker, tokens, state.shape[0]);
  checker.floats("out", out, {tokens, heads, v.columns()});
  checker.writes(out);
  if (!out.empty()) checker.writes(state);
  checker.not_negative("eps", eps);
  if (is_fused()) return check_fusion(checker, *this);
  checker.absent_without("convolution", "past", fusion.past);
  checker.absent_without("convolution", "norm_weight", fusion.norm_weight);
  checker.absent_without("convolution", "gate", fusion.gate);
  checker.absent_without("convolution", "counters", fusion.counters);
}

}  // namespace gatefuse
