#pragma once

#include "ops/checker.h"

namespace gatefuse {

// The step of a model with several residual streams (hyper-connections). For each stream s of a token:
//   with y,  x[s] += y_scale share[s] y
//   out[s] = rms(x[s]) weight[s] out_scale
// The share is logistic(gate[s]). With a query and a key it is logistic(sign(a) sqrt(max(|a|, 1e-6))), where
// a = query[s] . key[s] / sqrt(H). With neither it is 1.
struct StreamNorm {
  static constexpr const char* name = "stream_norm";
  static constexpr float least_affinity = 1e-6F;
  Tensor x;       // f32 [T, S, H]; written if y is given
  Tensor weight;  // floats [S, H]
  Tensor y;       // optional floats [T, H]
  Tensor gate;    // optional floats [T, S]
  Tensor query;   // optional floats [T, S, H]
  Tensor key;     // with a query, shaped as it
  Tensor out;     // floats [T, S, H]; may be the query itself, or x if there is no y
  float y_scale = 1;
  bool overwrite = false;  // x counts as zeros, whatever it holds
  float eps = 1e-6F;
  float out_scale = 1;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x, Field::updated, "x", "y");
    GATEFUSE_FIELD(weight);
    GATEFUSE_FIELD(y, Field::optional);
    GATEFUSE_FIELD(gate, Field::optional);
    GATEFUSE_FIELD(query, Field::optional);
    GATEFUSE_FIELD(key, Field::optional);
    GATEFUSE_FIELD(y_scale);
    GATEFUSE_FIELD(overwrite);
    GATEFUSE_FIELD(eps);
    GATEFUSE_FIELD(out_scale);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
