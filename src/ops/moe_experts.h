#pragma once

#include "ops/arithmetic.h"
#include "ops/experts.h"

namespace gatefuse {

// out[t] = sum over s of weights[t, s] expert(ids[t, s] - first_expert)(x[t]).
// An empty slot adds nothing, whatever its weight.
struct MoeExperts {
  static constexpr const char* name = "moe_experts";
  Tensor x;  // floats [T, H]
  Experts experts;
  Tensor ids;      // i32 or i64 [T, k]
  Tensor weights;  // floats [T, k]
  Tensor out;      // floats [T, H]; may be x itself
  Arithmetic arithmetic;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    experts.fields(visit);
    GATEFUSE_FIELD(ids);
    GATEFUSE_FIELD(weights);
    arithmetic.fields(visit);
    experts.scale_fields(visit);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
