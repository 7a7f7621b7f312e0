#pragma once

#include "ops/arithmetic.h"
#include "ops/experts.h"

namespace gatefuse {

// out[t, s] = activation(gate[id] x + gate_bias[id], up[id] x + up_bias[id]), with id = ids[t, s].
struct ExpertGateUp {
  static constexpr const char* name = "expert_gate_up";
  Tensor x;  // floats [T, K] or [T, k, K]
  GateUp gate_up;
  Tensor ids;  // i32 or i64 [T, k]
  Tensor out;  // floats [T, k, N]
  Arithmetic arithmetic;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    gate_up.fields(visit);
    GATEFUSE_FIELD(ids);
    arithmetic.fields(visit);
    gate_up.scale_fields(visit);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
