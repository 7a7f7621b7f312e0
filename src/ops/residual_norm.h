#pragma once

#include "ops/checker.h"

namespace gatefuse {

// With r = rows[t]:
//   with y,    x += layer_scale (y + bias) if either of those is given, and otherwise gate[r] y;
//   with out,  out = (rms(x) weight (1 + scale[r]) + shift[r]) out_scale, from x before it is rounded.
// A row outside the tables reads as NaN.
struct ResidualNorm {
  static constexpr const char* name = "residual_norm";
  Tensor x;       // floats [T, H]; written if y is given
  Tensor y;       // optional floats [T, H]
  Tensor out;     // optional floats [T, H]; may be y itself, or x if there is no y
  Tensor weight;  // optional floats [H]
  float eps = 1e-6F;
  float out_scale = 1;

  Tensor rows;   // optional ids [T]; without it, every token takes row 0
  Tensor gate;   // optional floats [R, H]
  Tensor scale;  // optional floats [R, H]
  Tensor shift;  // optional floats [R, H]

  Tensor bias;         // optional floats [H]
  Tensor layer_scale;  // optional floats [H]

  // For a model that also normalizes after each part of a layer. It goes with x, y and eps alone:
  //   x = (x + y_scale rms(y) y_weight) x_scale, or with another branch
  //   x = (x + y_scale rms(rms(y) y_weight + rms(other) other_weight) sum_weight) x_scale.
  struct Fusion {
    Tensor y_weight;      // floats [H]
    Tensor other;         // optional floats [T, H], with the next two
    Tensor other_weight;  // floats [H]
    Tensor sum_weight;    // floats [H]
    float y_scale = 1;
    Tensor x_scale;  // optional floats [1]

    static constexpr int longest_row = 8192;  // that kernels hold in registers; others take the plain form
  };
  Fusion fusion;
  bool centered = false;  // the norm first takes the mean off x, which makes it a LayerNorm

  bool is_fused() const { return static_cast<bool>(fusion.y_weight); }
  bool uses_gate() const { return gate && !bias && !layer_scale; }
  int64_t table_rows() const { return (gate ? gate : scale ? scale : shift).shape[0]; }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x, Field::updated, "x", "y");
    GATEFUSE_FIELD(y, Field::optional);
    GATEFUSE_FIELD(weight, Field::optional);
    GATEFUSE_FIELD(rows, Field::optional);
    GATEFUSE_FIELD(gate, Field::optional);
    GATEFUSE_FIELD(scale, Field::optional);
    GATEFUSE_FIELD(shift, Field::optional);
    GATEFUSE_FIELD(bias, Field::optional);
    GATEFUSE_FIELD(layer_scale, Field::optional);
    GATEFUSE_FIELD(eps);
    GATEFUSE_FIELD(out_scale);
    GATEFUSE_FIELD(centered);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
