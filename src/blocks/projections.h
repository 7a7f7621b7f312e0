// How a block takes its input from the residual stream, and adds its result to it.
#pragma once

#include "blocks/adapters.h"
#include "blocks/folding.h"

namespace gatefuse::blocks {

// With nothing around it but its adapter.
class PlainProjection {
 public:
  PlainProjection(Layer& layer, const Projection& projection);
  Tensor emit(const Pass& pass, const Tensor& x) const;

 private:
  weights::Id<weights::Projections> projection_;
  SideProduct side_;
};

// The projections of rms(x) norm, or in a bare layer of x, side by side in one panel.
class InputProjections {
 public:
  InputProjections(Layer& layer, const weights::Projections& projections, const char* norm = "attn_norm");
  // The columns before `first_wanted` are not written.
  Tensor emit(const Pass& pass, const Tensor& x, Type type = Type::f32, int64_t first_wanted = 0) const;

 private:
  // Neighbours whose input needs the same transform.
  struct Group {
    weights::Id<weights::Projections> projections;
    Transform transform;
    int64_t rows;
    SideProduct side;
  };

  weights::Id<Tensor> norm_;
  std::vector<Group> groups_;
  int64_t rows_ = 0;
  float eps_;
};

// x += residual_scale rms(result) norm, for a layer that normalizes after each part too. The one that ends
// its layer then multiplies x by the layer's output scale, if the file has one.
class NormedResidual {
 public:
  NormedResidual(Layer& layer, const std::string& norm, bool ends_layer = false);
  void emit(const Pass& pass, const Tensor& result, const Tensor& x) const;

  // The result is the sum of two branches, each under a norm of its own.
  struct Branch {
    Tensor result;
    weights::Id<Tensor> norm;
  };
  void emit(const Pass& pass, const Branch& first, const Branch& second, const Tensor& x) const;

 private:
  ResidualNorm update(const Pass& pass, const Branch& branch, const Tensor& x) const;

  weights::Id<Tensor> norm_;
  weights::Id<Tensor> output_scale_;
  float eps_;
  float scale_;
};

// x += residual_scale projection(values), with a norm in between if one is named. In a bare layer, the
// projection replaces x.
class OutputProjection {
 public:
  OutputProjection(Layer& layer, const std::string& name, int64_t columns, const char* norm_after = nullptr,
                   bool ends_layer = false);
  void emit(const Pass& pass, const Tensor& values, const Tensor& x) const;

 private:
  weights::Id<weights::Projections> projection_;
  float scale_;
  bool is_bare_;
  Transform transform_;
  SideProduct side_;
  std::optional<NormedResidual> normed_;
};

// [T, heads, size] out of a panel's columns from `first` on, with a head every `step` of them.
Tensor heads_in(const Tensor& panel, int64_t first, int64_t heads, int64_t size, int64_t step);
inline Tensor heads_in(const Tensor& panel, int64_t first, int64_t heads, int64_t size) {
  return heads_in(panel, first, heads, size, size);
}

}  // namespace gatefuse::blocks
