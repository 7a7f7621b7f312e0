#include "blocks/derived_weights.h"

#include <cmath>

#include "backends/reference/matrix.h"
#include "blocks/adapters.h"

namespace gatefuse::blocks {
namespace {

Tensor allocate_like(Layer& layer, const Tensor& tensor, Type type) {
  return layer.weights.allocate(type, std::span(tensor.shape).first(tensor.rank));
}

std::vector<double> values_of(const Tensor& tensor, int64_t row = 0) {
  std::vector<double> values(tensor.columns());
  reference::decode_row(tensor, row, values.data());
  return values;
}

void note_moves(Adapters& adapters, const Tensor& stored, const Tensor& sorted, int64_t groups,
                std::initializer_list<RowRange> ranges) {
  int64_t next = 0;
  for (const auto& [first, count] : ranges) {
    for (int64_t group = 0; group < groups; ++group, next += count)
      adapters.follow(stored.slice(0, group * (stored.rows() / groups) + first, count),
                      sorted.slice(0, next, count));
  }
}

}  // namespace

Projection sort_grouped_rows(Layer& layer, Projection projection, int64_t groups,
                             std::initializer_list<RowRange> ranges) {
  if (!layer.reader.file().has_data()) return projection;
  for (Tensor* tensor : {&projection.weight, &projection.bias}) {
    if (!*tensor) continue;
    const int64_t group_bytes = tensor->bytes() / groups;
    const int64_t row_bytes = tensor->bytes() / tensor->shape[0];
    const Tensor sorted = allocate_like(layer, *tensor, tensor->type);
    std::byte* next = sorted.at();
    for (const auto& [first, count] : ranges) {
      for (int64_t group = 0; group < groups; ++group)
        next = std::copy_n(tensor->at() + group * group_bytes + first * row_bytes, count * row_bytes, next);
    }
    if (tensor == &projection.weight) note_moves(layer.adapters, *tensor, sorted, groups, ranges);
    *tensor = sorted;
  }
  return projection;
}

weights::MoeBlock read_experts_with_router_norm(Layer& layer, const ExpertStyle& style) {
  const int64_t hidden = layer.hidden_size;
  const Tensor router_norm = layer.reader.floats("ffn_gate_inp.scale", {hidden}, weights::Need::required);
  weights::MoeBlock block = read_experts(layer.reader, layer.index, style);
  const Tensor stored = block.weights.router;
  if (!layer.reader.file().has_data()) {
    block.weights.router = Tensor::dense(nullptr, Type::f32, {stored.shape[0], hidden});
    return block;
  }

  // A weight of 0 would hide its input from the router. This is far too little for the experts to notice.
  constexpr double least_weight = 0x1p-30;
  std::vector<double> norm = values_of(block.norm_weight);
  for (double& weight : norm) weight = std::copysign(std::max(std::abs(weight), least_weight), weight);
  block.norm_weight = allocate_like(layer, block.norm_weight, Type::f32);
  std::ranges::transform(norm, static_cast<float*>(block.norm_weight.data),
                         [](double weight) { return static_cast<float>(weight); });

  std::vector<double> ratios = values_of(router_norm);
  for (int64_t column = 0; column < hidden; ++column)
    ratios[column] /= norm[column] * std::sqrt(static_cast<double>(hidden));
  block.weights.router = allocate_like(layer, stored, Type::f32);
  for (int64_t expert = 0; expert < stored.shape[0]; ++expert) {
    std::ranges::transform(values_of(stored, expert), ratios,
                           reinterpret_cast<float*>(block.weights.router.at(expert)),
                           [](double weight, double ratio) { return static_cast<float>(weight * ratio); });
  }
  return block;
}

}  // namespace gatefuse::blocks
