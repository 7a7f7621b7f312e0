#include "ops/combine.h"

#include "ops/experts.h"

namespace gatefuse {

void Combine::check(Checker& checker) const {
  checker.floats("slots", slots, {Checker::any, Checker::any, Checker::any});
  const int64_t tokens = slots.shape[0];
  check_slot_count(checker, "slots", tokens, slots.shape[1]);
  checker.floats("weights", weights, {tokens, slots.shape[1]});
  checker.optional_floats("shared", shared, {tokens, slots.columns()});
  checker.optional_floats("shared_gate", shared_gate, {tokens});
  checker.require(shared || !shared_gate, "shared_gate", "expected it only with shared, got it alone");
  checker.floats("out", out, {tokens, slots.columns()});
  checker.writes(out);
}

}  // namespace gatefuse
