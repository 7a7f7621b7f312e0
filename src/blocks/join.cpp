#include "blocks/join.h"

namespace gatefuse::blocks {

Join::Join(Layer& layer, int64_t streams)
    : hidden_(layer.hidden_size),
      streams_(streams),
      eps_(layer.eps),
      embedding_norm_(layer.floats("nextn.enorm.weight", {hidden_})),
      source_norm_(layer.floats("nextn.hnorm.weight", {std::max<int64_t>(streams, 1) * hidden_})),
      projection_(
          layer.weights.add(weights::Projections{layer.projection("nextn.eh_proj", hidden_, 2 * hidden_)})),
      transform_(layer.folding.before(layer.weights[projection_].front().weight)) {}

void Join::emit(const Pass& pass, const Embedding& embedding, const Tensor& x) const {
  const auto normalize = [&](const Tensor& rows, const Tensor& weight, const Tensor& out) {
    pass.program.add(ResidualNorm{.x = rows, .out = out, .weight = weight, .eps = eps_});
  };
  const auto part = [&](const Tensor& rows, int64_t index) {
    return rows.slice(rows.rank - 1, index * hidden_, hidden_);
  };
  const Tensor both = pass.program.value(x.shape[0], 2 * hidden_);
  const Tensor temporary = pass.program.value(x.shape[0], hidden_);
  embedding.emit(pass, temporary);
  normalize(temporary, pass.weights[embedding_norm_], part(both, 0));
  for (int64_t stream = 0; stream < std::max<int64_t>(streams_, 1); ++stream) {
    const int64_t place = streams_ != 0 ? stream + 1 : 0;
    Tensor source = part(pass.source.rows, place);
    // The head was trained on what the logits are made from, which is past the final norm.
    if (const Tensor& final_norm = pass.weights[pass.source.norm])
      normalize(std::exchange(source, temporary), final_norm, temporary);
    normalize(source, part(pass.weights[source_norm_], stream), part(both, 1));
    transform_.emit(pass, linear_of(both, pass.weights[projection_].front(), part(x, place), pass.arithmetic,
                                    {.settled = true}));
  }
}

}  // namespace gatefuse::blocks
