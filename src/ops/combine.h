#pragma once

#include "ops/checker.h"

namespace gatefuse {

// out[t] = sum over s of weights[t, s] slots[t, s], plus logistic(shared_gate[t]) shared[t].
struct Combine {
  static constexpr const char* name = "combine";
  Tensor slots;        // floats [T, k, H]
  Tensor weights;      // floats [T, k]
  Tensor shared;       // optional floats [T, H]
  Tensor shared_gate;  // optional floats [T]; without it, shared has weight 1
  Tensor out;          // floats [T, H]

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(slots);
    GATEFUSE_FIELD(weights);
    GATEFUSE_FIELD(shared, Field::optional);
    GATEFUSE_FIELD(shared_gate, Field::optional);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
