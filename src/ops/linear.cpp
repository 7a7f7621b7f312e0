#include "ops/linear.h"

namespace gatefuse {

void Linear::check(Checker& checker) const {
  checker.packed("weight", weight, {Checker::any, Checker::any});
  checker.require(weight.columns() > 0, "weight", "expected rows of at least one value, got ", weight);
  checker.floats("x", x, {Checker::any, weight.columns()});
  checker.optional_floats("bias", bias, {weight.shape[0]});
  int64_t rows = weight.shape[0];
  for (const Projection& other : fusion.others) {
    if (!other.weight) continue;
    checker.require(fusion.others[0].weight && !fusion.residual, "others",
                    "expected them from the first on, and without a residual");
    checker.packed("others", other.weight, {Checker::any, weight.columns()});
    checker.optional_floats("others", other.bias, {other.weight.shape[0]});
    rows += other.weight.shape[0];
  }
  checker.floats("out", out, {x.shape[0], rows});
  checker.optional_floats("norm_weight", fusion.norm_weight, {weight.columns()});
  checker.optional_floats("residual", fusion.residual, {x.shape[0], weight.shape[0]});
  checker.require(!fusion.norm_weight || !fusion.residual, "residual", "expected it or a norm, got both");
  checker.not_negative("eps", fusion.eps);
  checker.finite("residual_scale", fusion.scale);
  checker.writes(out, &fusion.residual);

  arithmetic.check(checker);
}

}  // namespace gatefuse
