#include "ops/gated_delta.h"

namespace gatefuse {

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
}

}  // namespace gatefuse
