#include "ops/gated_activation.h"

namespace gatefuse {

void GatedActivation::check(Checker& checker) const {
  checker.floats("gate", gate, {Checker::any, Checker::any});
  const int64_t tokens = gate.shape[0];
  const int64_t columns = gate.columns();
  checker.floats("up", up, {tokens, columns});
  checker.optional_floats("gate_bias", gate_bias, {columns});
  checker.optional_floats("up_bias", up_bias, {columns});
  checker.floats("out", out, {tokens, columns});
  checker.writes(out, same_view(out, up) ? &up : &gate);
  activation.check(checker);
  checker.finite("out_scale", out_scale);
}

}  // namespace gatefuse
