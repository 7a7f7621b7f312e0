#pragma once

#include "ops/checker.h"

namespace gatefuse {

// out = the decoded values of weight.
struct Dequantize {
  static constexpr const char* name = "dequantize";
  Tensor weight;  // packed [..., K]
  Tensor out;     // floats of the same shape

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(weight, Field::packed, "w");
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
