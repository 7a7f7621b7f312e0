#include "blocks/feed_forward.h"

#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

void add_where_it_lies(const Pass& pass, weights::Id<weights::MoeBlock> id, MoeLayer layer) {
  layer.settled = !pass.weights.is_on_host(id);
  if (layer.settled) {
    pass.program.add(layer);
  } else {
    pass.program.add_on_host(layer);
  }
}

// One operator does it all, from the norm to the residual.
class FeedForward final : public Block {
 public:
  FeedForward(Layer& layer, weights::MoeBlock block) {
    block.weights.folds = layer.folding.before(block.weights);
    weights_ = layer.weights.add(block);
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    add_where_it_lies(pass, weights_, pass.weights[weights_].block(x, x, pass.arithmetic));
  }
  bool has_state() const override { return false; }

 private:
  weights::Id<weights::MoeBlock> weights_;
};

class FeedForwardBetweenNorms final : public Block {
 public:
  FeedForwardBetweenNorms(Layer& layer, const weights::MoeBlock& block, const char* norm_after)
      : norm_(layer.weights.add(block.norm_weight)),
        eps_(layer.eps),
        weights_(layer.weights.add(block)),
        residual_(layer, norm_after) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    const Tensor values = pass.program.value(x.shape[0], x.columns());
    pass.program.add(ResidualNorm{.x = x, .out = values, .weight = pass.weights[norm_], .eps = eps_});
    add_where_it_lies(pass, weights_, pass.weights[weights_].layer(values, values, pass.arithmetic));
    residual_.emit(pass, values, x);
  }
  bool has_state() const override { return false; }

 private:
  weights::Id<Tensor> norm_;
  float eps_;
  weights::Id<weights::MoeBlock> weights_;
  NormedResidual residual_;
};

// The form that MoeLayer::is_dense() describes, for which every back end has a path without routing.
weights::MoeBlock read_dense(Layer& layer, const FeedForwardStyle& style) {
  const auto bank = [](const Tensor& tensor) { return tensor ? tensor.repeat(0, 1) : Tensor{}; };
  const Projection gate = layer.projection("ffn_gate", Checker::any, layer.hidden_size);
  const Projection up = layer.projection("ffn_up", gate.weight.shape[0], layer.hidden_size);
  const Projection down = layer.projection("ffn_down", layer.hidden_size, gate.weight.shape[0]);
  const Tensor norm =
      layer.reader.floats(join_text(style.norm, ".weight"), {layer.hidden_size}, weights::Need::required);
  const GateUp gate_up{
      bank(gate.weight), bank(up.weight), bank(gate.bias), bank(up.bias), {style.activation}};
  return {{.router = bank(norm),
           .routing = {.top_k = 1},
           .experts = {gate_up, bank(down.weight), bank(down.bias)}},
          norm,
          layer.eps,
          layer.residual_scale};
}

}  // namespace

BlockPointer feed_forward(Layer& layer, const FeedForwardStyle& style) {
  const weights::MoeBlock block = read_dense(layer, style);
  if (style.norm_after != nullptr)
    return std::make_shared<FeedForwardBetweenNorms>(layer, block, style.norm_after);
  return std::make_shared<FeedForward>(layer, block);
}

BlockPointer experts(Layer& layer, const ExpertStyle& style) {
  return std::make_shared<FeedForward>(layer, read_experts(layer.reader, layer.index, style));
}

}  // namespace gatefuse::blocks
