#include "ops/transposed_matmul.h"

namespace gatefuse {

void TransposedMatmul::check(Checker& checker) const {
  if (ids) {
    check_bank(checker, "weight", weight);
    check_slot_ids(checker, ids);
    check_slot_input(checker, x, ids, weight.shape[1]);
    checker.floats("out", out, {ids.shape[0], ids.shape[1], weight.columns()});
  } else {
    checker.packed("weight", weight, {Checker::any, Checker::any});
    checker.floats("x", x, {Checker::any, weight.shape[0]});
    checker.floats("out", out, {x.shape[0], weight.columns()});
  }
  checker.require(x.columns() > 0, "weight", "expected at least one row, got ", weight);
  checker.optional_scales("weight_scale", weight_scale, bank().shape[0]);
  checker.writes(out);
}

}  // namespace gatefuse
