#include "ops/moe_experts.h"

namespace gatefuse {

void MoeExperts::check(Checker& checker) const {
  experts.check(checker);
  check_slot_ids(checker, ids);
  checker.floats("x", x, {ids.shape[0], experts.hidden_size()});
  checker.floats("weights", weights, {ids.shape[0], ids.shape[1]});
  checker.floats("out", out, {ids.shape[0], experts.hidden_size()});
  checker.writes(out, &x);
  arithmetic.check(checker);
}

}  // namespace gatefuse
