#include "ops/gated_activation.h"

namespace gatefuse {

void GatedActivation::check(Checker& checker) const {
  checker.floats("gate", gate, {});
  checker.require(gate.rank == 2 || gate.rank == 3, "gate", "expected shape [T, N] or [T, heads, N], got ",
                  gate);
  checker.floats("up", up, {});
  checker.same_shape("up", up, gate);
  checker.optional_floats("gate_bias", gate_bias, {gate.columns()});
  checker.optional_floats("up_bias", up_bias, {gate.columns()});
  checker.floats("out", out, {});
  checker.same_shape("out", out, gate);
  checker.writes(out, same_view(out, up) ? &up : &gate);
  activation.check(checker);
  checker.finite("out_scale", out_scale);
}

}  // namespace gatefuse
