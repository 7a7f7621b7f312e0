#pragma once

#include "ops/activation.h"

namespace gatefuse {

// out = activation(gate + gate_bias, up + up_bias) out_scale.
struct GatedActivation {
  static constexpr const char* name = "gated_activation";
  Tensor gate;       // floats [T, N] or [T, heads, N]
  Tensor up;         // floats, shaped as gate
  Tensor gate_bias;  // optional floats [N]
  Tensor up_bias;    // optional floats [N]
  Tensor out;        // floats, shaped as gate; may be gate or up itself
  Activation activation;
  float out_scale = 1;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(gate);
    GATEFUSE_FIELD(up);
    GATEFUSE_FIELD(gate_bias, Field::optional);
    GATEFUSE_FIELD(up_bias, Field::optional);
    GATEFUSE_FIELD(activation, Field::none, "kind");
    GATEFUSE_FIELD(out_scale);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
