#include "ops/expert_gate_up.h"

namespace gatefuse {

void ExpertGateUp::check(Checker& checker) const {
  gate_up.check(checker);
  check_slot_ids(checker, ids);
  check_slot_input(checker, x, ids, gate_up.gate.columns());
  checker.floats("out", out, {ids.shape[0], ids.shape[1], gate_up.gate.shape[1]});
  checker.writes(out);
  arithmetic.check(checker);
}

}  // namespace gatefuse
