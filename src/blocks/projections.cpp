#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

weights::Projections without_first_rows(const weights::Projections& projections, int64_t count) {
  weights::Projections rest;
  for (Projection projection : projections) {
    const int64_t rows = projection.weight.shape[0];
    const int64_t dropped = std::min(count, rows);
    count -= dropped;
    for (Tensor* tensor : {&projection.weight, &projection.bias}) {
      if (*tensor) *tensor = tensor->slice(0, dropped, rows - dropped);
    }
    if (dropped != rows) rest.push_back(projection);
  }
  return rest;
}

}  // namespace

PlainProjection::PlainProjection(Layer& layer, const Projection& projection)
    : projection_(layer.weights.add(weights::Projections{projection})),
      side_(layer.adapters.beside({projection})) {}

Tensor PlainProjection::emit(const Pass& pass, const Tensor& x) const {
  const Projection& projection = pass.weights[projection_].front();
  const Tensor out = pass.program.value(x.shape[0], projection.weight.shape[0]);
  pass.program.add(
      linear_of(x, projection, out, pass.arithmetic, {.settled = true, .adapter = side_.in(pass)}));
  return out;
}

InputProjections::InputProjections(Layer& layer, const weights::Projections& projections, const char* norm)
    : norm_(layer.is_bare ? weights::Id<Tensor>{}
                          : layer.floats(join_text(norm, ".weight"), {layer.hidden_size})),
      eps_(layer.eps) {
  const auto is_folded = [&](size_t index) {
    return static_cast<bool>(layer.folding.before(projections[index].weight));
  };
  for (size_t first = 0, next = 0; first < projections.size(); first = next) {
    weights::Projections group;
    int64_t rows = 0;
    for (; next < projections.size() && is_folded(next) == is_folded(first); ++next)
      rows += group.emplace_back(projections[next]).weight.shape[0];
    groups_.push_back({layer.weights.add(group), layer.folding.before(group.front().weight), rows,
                       layer.adapters.beside(group)});
    rows_ += rows;
  }
}

Tensor InputProjections::emit(const Pass& pass, const Tensor& x, Type type, int64_t first_wanted) const {
  const Tensor panel = pass.program.value(x.shape[0], rows_, type);
  int64_t end = 0;
  for (const Group& group : groups_) {
    end += group.rows;
    const int64_t rows = std::min(end - first_wanted, group.rows);
    if (rows <= 0) continue;
    const weights::Projections projections =
        without_first_rows(pass.weights[group.projections], group.rows - rows);
    Linear::Fusion fusion{.norm_weight = pass.weights[norm_], .eps = eps_, .settled = true};
    fusion.adapter = group.side.in(pass, group.rows - rows);
    for (size_t index = 1; index < projections.size(); ++index)
      fusion.others.at(index - 1) = projections[index];
    group.transform.emit(
        pass, linear_of(x, projections.front(), panel.slice(1, end - rows, rows), pass.arithmetic, fusion));
  }
  return panel;
}

NormedResidual::NormedResidual(Layer& layer, const std::string& norm, bool ends_layer)
    : norm_(layer.floats(norm + ".weight", {layer.hidden_size})),
      eps_(layer.eps),
      scale_(layer.residual_scale) {
  constexpr const char* output_scale = "layer_output_scale.weight";
  if (ends_layer && layer.reader.has(output_scale)) output_scale_ = layer.floats(output_scale, {1});
}

ResidualNorm NormedResidual::update(const Pass& pass, const Branch& branch, const Tensor& x) const {
  return {
      .x = x,
      .y = branch.result,
      .eps = eps_,
      .fusion = {
          .y_weight = pass.weights[branch.norm], .y_scale = scale_, .x_scale = pass.weights[output_scale_]}};
}

void NormedResidual::emit(const Pass& pass, const Tensor& result, const Tensor& x) const {
  pass.program.add(update(pass, {result, norm_}, x));
}

void NormedResidual::emit(const Pass& pass, const Branch& first, const Branch& second,
                          const Tensor& x) const {
  ResidualNorm call = update(pass, first, x);
  call.fusion.other = second.result;
  call.fusion.other_weight = pass.weights[second.norm];
  call.fusion.sum_weight = pass.weights[norm_];
  pass.program.add(call);
}

OutputProjection::OutputProjection(Layer& layer, const std::string& name, int64_t columns,
                                   const char* norm_after, bool ends_layer)
    : projection_(
          layer.weights.add(weights::Projections{layer.projection(name, layer.hidden_size, columns)})),
      scale_(layer.residual_scale),
      is_bare_(layer.is_bare),
      transform_(layer.folding.before(layer.weights[projection_].front().weight)),
      side_(layer.adapters.beside(layer.weights[projection_])) {
  if (norm_after != nullptr) normed_.emplace(layer, norm_after, ends_layer);
}

void OutputProjection::emit(const Pass& pass, const Tensor& values, const Tensor& x) const {
  const Projection& projection = pass.weights[projection_].front();
  if (!normed_) {
    return transform_.emit(pass, linear_of(values, projection, x, pass.arithmetic,
                                           {.residual = is_bare_ ? Tensor{} : x,
                                            .scale = scale_,
                                            .settled = true,
                                            .adapter = side_.in(pass)}));
  }
  const Tensor result = pass.program.value(x.shape[0], x.columns());
  transform_.emit(pass, linear_of(values, projection, result, pass.arithmetic,
                                  {.settled = true, .adapter = side_.in(pass)}));
  normed_->emit(pass, result, x);
}

Tensor heads_in(const Tensor& panel, int64_t first, int64_t heads, int64_t size, int64_t step) {
  Tensor view = panel.slice(1, first, size).repeat(1, heads);
  view.strides[1] = row_bytes(panel.type, step);
  return view;
}

}  // namespace gatefuse::blocks
