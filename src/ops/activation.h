// The gated activations, of a gate g and an up value u, with s the logistic function.
#pragma once

#include "ops/checker.h"

namespace gatefuse {

enum class ActivationKind : int32_t {
  swiglu = 0,          // g s(g) u
  situ = 1,            // gate_cap tanh(g / gate_cap) s(g) up_cap tanh(u / up_cap)
  swiglu_clamped = 2,  // g = min(g, limit), u = clamp(u, -limit, limit); g s(alpha g) (u + 1)
  geglu = 3,           // gelu(g) u, in the tanh form
  glu = 4,             // s(g) u
  bilinear = 5,        // g u
};

constexpr auto names_of(ActivationKind /*any*/) {
  return std::array{"swiglu", "situ", "swiglu_clamped", "geglu", "glu", "bilinear"};
}

struct Activation {
  ActivationKind kind = ActivationKind::swiglu;
  float gate_cap = 4;
  float up_cap = 25;
  float limit = 7;
  float alpha = 1.702F;

  void check(const Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD_AS(activation, kind);
    GATEFUSE_FIELD(gate_cap);
    GATEFUSE_FIELD(up_cap);
    GATEFUSE_FIELD(limit);
    GATEFUSE_FIELD(alpha);
  }
};

}  // namespace gatefuse
