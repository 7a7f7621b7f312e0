#include "ops/expert_matmul.h"

namespace gatefuse {

void ExpertMatmul::check(Checker& checker) const {
  check_bank(checker, "weight", weight);
  check_slot_ids(checker, ids);
  check_slot_input(checker, x, ids, weight.columns());
  checker.optional_floats("bias", bias, {weight.shape[0], weight.shape[1]});
  checker.optional_scales("weight_scale", weight_scale, weight.shape[0]);
  checker.floats("out", out, {ids.shape[0], ids.shape[1], weight.shape[1]});
  checker.writes(out);
  arithmetic.check(checker);
}

}  // namespace gatefuse
