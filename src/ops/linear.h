#pragma once

#include "ops/arithmetic.h"
#include "ops/checker.h"

namespace gatefuse {

struct Projection {
  Tensor weight;  // packed [N, K]
  Tensor bias;    // optional floats [N]
  Tensor scale;   // optional f32 [1]: a factor on all weights, as NVFP4 and F8_E4M3 come with
};

// A side product of low rank, as LoRA trains it. Both matrices are f16, in aligned rows.
struct Adapter {
  static constexpr int rank_step = 8;
  // What the shared memory of a kernel for decoding holds.
  static constexpr int most_small_ranks = 128;
  static constexpr int64_t most_small_values = int64_t{1} << 19;
  static constexpr int64_t most_small_columns = 32768;
  static constexpr int64_t most_small_tokens = 8;

  Tensor down;  // [R, K]
  Tensor up;    // [N, R], for all the projections of a call

  explicit operator bool() const { return static_cast<bool>(down); }
  bool is_small(int64_t tokens) const {
    return tokens <= most_small_tokens && down.rows() <= most_small_ranks && down.columns() % 8 == 0 &&
           down.columns() <= most_small_columns && down.rows() * down.columns() <= most_small_values;
  }
};

// out[t] = weight x[t] + bias.
struct Linear {
  static constexpr const char* name = "linear";
  Tensor x;       // floats [T, K]
  Tensor weight;  // packed [N, K]
  Tensor bias;    // optional floats [N]
  Tensor out;     // floats [T, N]
  Arithmetic arithmetic;

  // What a layer does around it: a residual, or else a norm and other projections.
  struct Fusion {
    Tensor norm_weight;  // optional floats [K]: x is read as rms(x) norm_weight
    float eps = 1e-6F;
    Tensor residual;  // optional floats [T, N], which may be out: out = residual + scale (weight x + bias)
    float scale = 1;
    bool settled = false;  // no operation that may still run writes the weights
    // Optional, without a residual: other projections of x, whose results follow the first's in out.
    std::array<Projection, 3> others;
    Adapter adapter;  // optional: adds up (down x) to the products
  };
  Fusion fusion;
  Tensor weight_scale;  // as a Projection's

  bool is_fused() const { return fusion.norm_weight || fusion.residual || fusion.others[0].weight; }
  // The first and the others, of which those that are left out have no weight.
  std::array<Projection, 4> projections() const {
    return {Projection{weight, bias, weight_scale}, fusion.others[0], fusion.others[1], fusion.others[2]};
  }

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    GATEFUSE_FIELD(weight, Field::packed, "w");
    GATEFUSE_FIELD(bias, Field::optional);
    arithmetic.fields(visit);
    GATEFUSE_FIELD_AS(norm_weight, fusion.norm_weight, Field::optional);
    GATEFUSE_FIELD_AS(eps, fusion.eps);
    GATEFUSE_FIELD_AS(residual, fusion.residual, Field::optional);
    GATEFUSE_FIELD_AS(residual_scale, fusion.scale);
    GATEFUSE_FIELD_AS(weight2, fusion.others[0].weight, Field::optional | Field::packed, "w2");
    GATEFUSE_FIELD_AS(bias2, fusion.others[0].bias, Field::optional);
    GATEFUSE_FIELD_AS(weight3, fusion.others[1].weight, Field::optional | Field::packed, "w3");
    GATEFUSE_FIELD_AS(bias3, fusion.others[1].bias, Field::optional);
    GATEFUSE_FIELD_AS(weight4, fusion.others[2].weight, Field::optional | Field::packed, "w4");
    GATEFUSE_FIELD_AS(bias4, fusion.others[2].bias, Field::optional);
    GATEFUSE_FIELD_AS(settled, fusion.settled);
    GATEFUSE_FIELD(weight_scale, Field::optional);
    GATEFUSE_FIELD_AS(weight_scale2, fusion.others[0].scale, Field::optional);
    GATEFUSE_FIELD_AS(weight_scale3, fusion.others[1].scale, Field::optional);
    GATEFUSE_FIELD_AS(weight_scale4, fusion.others[2].scale, Field::optional);
    GATEFUSE_FIELD(out, Field::output);
  }
};

inline Linear linear_of(const Tensor& x, const Projection& projection, const Tensor& out,
                        const Arithmetic& arithmetic, const Linear::Fusion& fusion = {}) {
  return {x, projection.weight, projection.bias, out, arithmetic, fusion, projection.scale};
}

}  // namespace gatefuse
