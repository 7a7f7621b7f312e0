#pragma once

#include "ops/arithmetic.h"
#include "ops/checker.h"

namespace gatefuse {

// out[t] = weight x[t] + bias.
struct Linear {
  static constexpr const char* name = "linear";
  Tensor x;       // floats [T, K]
  Tensor weight;  // packed [N, K]
  Tensor bias;    // optional floats [N]
  Tensor out;     // floats [T, N]
  Arithmetic arithmetic;

  void check(Checker& checker) const;
};

}  // namespace gatefuse
