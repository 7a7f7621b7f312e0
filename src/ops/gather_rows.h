#pragma once

#include "ops/checker.h"

namespace gatefuse {

// out[t] = the decoded row weight[ids[t]], or zeros for an id outside weight.
struct GatherRows {
  static constexpr const char* name = "gather_rows";
  Tensor weight;  // packed [N, K]
  Tensor ids;     // i32 or i64 [T]
  Tensor out;     // floats [T, K]

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(weight, Field::packed, "w");
    GATEFUSE_FIELD(ids);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
