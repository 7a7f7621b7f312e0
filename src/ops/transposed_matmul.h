#pragma once

#include "ops/experts.h"

namespace gatefuse {

// out[t] = x[t] weight, or with ids out[t, s] = x weight[ids[t, s]]: the gradients of Linear and
// ExpertMatmul.
struct TransposedMatmul {
  static constexpr const char* name = "transposed_matmul";
  Tensor x;             // floats [T, N], or with ids also [T, k, N]
  Tensor weight;        // packed [N, K], or with ids [E, N, K]
  Tensor ids;           // optional ids [T, k]
  Tensor out;           // floats [T, K], or with ids [T, k, K]
  Tensor weight_scale;  // optional f32 [1] or [E]

  Tensor bank() const { return ids ? weight : weight.repeat(0, 1); }
  int64_t top_k() const { return ids ? ids.shape[1] : 1; }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    GATEFUSE_FIELD(weight, Field::packed, "w");
    GATEFUSE_FIELD(ids, Field::optional);
    GATEFUSE_FIELD(weight_scale, Field::optional);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
