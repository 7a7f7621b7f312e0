#pragma once

#include "ops/activation.h"

namespace gatefuse {

// out = activation(gate + gate_bias, up + up_bias) out_scale.
struct GatedActivation {
  static constexpr const char* name = "gated_activation";
  Tensor gate;       // floats [T, N]
  Tensor up;         // floats [T, N]
  Tensor gate_bias;  // optional floats [N]
  Tensor up_bias;    // optional floats [N]
  Tensor out;        // floats [T, N]; may be gate or up itself
  Activation activation;
  float out_scale = 1;

  void check(Checker& checker) const;
};

}  // namespace gatefuse
