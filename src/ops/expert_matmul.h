#pragma once

#include "ops/arithmetic.h"
#include "ops/experts.h"

namespace gatefuse {

// out[t, s] = weight[ids[t, s]] x + bias[ids[t, s]].
struct ExpertMatmul {
  static constexpr const char* name = "expert_matmul";
  Tensor x;       // floats [T, K] or [T, k, K]
  Tensor weight;  // packed [E, N, K]
  Tensor ids;     // i32 or i64 [T, k]
  Tensor bias;    // optional floats [E, N]
  Tensor out;     // floats [T, k, N]
  Arithmetic arithmetic;
  Tensor weight_scale;  // optional f32 [E]: a factor on all of an expert's weights

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    GATEFUSE_FIELD(weight, Field::packed, "w");
    GATEFUSE_FIELD(ids);
    GATEFUSE_FIELD(bias, Field::optional);
    arithmetic.fields(visit);
    GATEFUSE_FIELD(weight_scale, Field::optional);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
