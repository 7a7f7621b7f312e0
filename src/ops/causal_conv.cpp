#include "ops/causal_conv.h"

namespace gatefuse {

void CausalConv::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.floats("x", x, {any, any});
  checker.floats("weight", weight, {x.columns(), any});
  checker.require(weight.columns() >= 2 && weight.columns() <= widest_convolution, "weight",
                  "expected a width from 2 to ", widest_convolution, ", got ", weight);
  checker.require(dilation >= 1 && dilation <= largest_dilation, "dilation", "expected 1 to ",
                  largest_dilation, ", got ", dilation);
  checker.typed("state", state, Type::f32, {any, kept(), x.columns()});
  sequences.check(checker, x.shape[0], state.shape[0]);
  checker.floats("out", out, {x.shape[0], x.columns()});
  checker.writes(out);
  if (!out.empty()) checker.writes(state);
}

}  // namespace gatefuse
