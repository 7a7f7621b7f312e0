#include "blocks/projections.h"

namespace gatefuse::blocks {

InputProjections::InputProjections(Layer& layer, const weights::Projections& projections)
    : norm_(layer.floats("attn_norm.weight", {layer.hidden_size})),
      projections_(layer.weights.add(projections)),
      eps_(layer.eps) {}

Tensor InputProjections::emit(const Pass& pass, const Tensor& x, Type type) const {
  const weights::Projections& projections = pass.weights[projections_];
  Linear::Fusion fusion{.norm_weight = pass.weights[norm_], .eps = eps_, .settled = true};
  int64_t width = projections.front().weight.shape[0];
  for (size_t index = 1; index < projections.size(); ++index) {
    fusion.others.at(index - 1) = projections[index];
    width += projections[index].weight.shape[0];
  }
  const Tensor panel = pass.program.value(x.shape[0], width, type);
  pass.program.add(linear_of(x, projections.front(), panel, pass.arithmetic, fusion));
  return panel;
}

NormedResidual::NormedResidual(Layer& layer, const std::string& norm)
    : norm_(layer.floats(norm + ".weight", {layer.hidden_size})),
      eps_(layer.eps),
      scale_(layer.residual_scale) {}

void NormedResidual::emit(const Pass& pass, const Tensor& result, const Tensor& x) const {
  pass.program.add(ResidualNorm{
      .x = result, .out = result, .weight = pass.weights[norm_], .eps = eps_, .out_scale = scale_});
  pass.program.add(ResidualNorm{.x = x, .y = result});
}

OutputProjection::OutputProjection(Layer& layer, const std::string& name, int64_t columns,
                                   const char* norm_after)
    : projection_(
          layer.weights.add(weights::Projections{layer.projection(name, layer.hidden_size, columns)})),
      scale_(layer.residual_scale) {
  if (norm_after != nullptr) normed_.emplace(layer, norm_after);
}

void OutputProjection::emit(const Pass& pass, const Tensor& values, const Tensor& x) const {
  const Projection& projection = pass.weights[projection_].front();
  if (!normed_) {
    return pass.program.add(
        linear_of(values, projection, x, pass.arithmetic, {.residual = x, .scale = scale_, .settled = true}));
  }
  const Tensor result = pass.program.value(x.shape[0], x.columns());
  pass.program.add(linear_of(values, projection, result, pass.arithmetic, {.settled = true}));
  normed_->emit(pass, result, x);
}

Tensor heads_in(const Tensor& panel, int64_t first, int64_t heads, int64_t size, int64_t step) {
  Tensor view = panel.slice(1, first, size).repeat(1, heads);
  view.strides[1] = row_bytes(panel.type, step);
  return view;
}

}  // namespace gatefuse::blocks
