#include "blocks/feed_forward.h"

#include "blocks/adapted_feed_forward.h"
#include "blocks/derived_weights.h"
#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

using BlockId = weights::Id<weights::MoeBlock>;

// Weights that are no feed-forward block of the catalog lie on the device.
void add_where_it_lies(const Pass& pass, MoeLayer layer, std::optional<BlockId> id) {
  const weights::Home home = id ? pass.weights.home_of(*id) : weights::Home::device;
  const weights::RelayAccess& access = pass.weights.relay;
  const int64_t tokens = layer.x.shape[0];
  layer.index = id ? static_cast<int>(pass.weights.index_of(*id)) : -1;
  layer.settled = home != weights::Home::host;
  if (home == weights::Home::cache && tokens <= access.most_tokens) {
    layer.cached = {.places = Tensor::dense(access.places, Type::i32, {tokens, layer.weights.routing.top_k}),
                    .relay = access.relay};
  } else if (home != weights::Home::device) {
    return pass.program.add_on_host(layer);
  }
  pass.program.add(layer);
}

// One operator does it all, from the norm to the residual.
class FeedForward final : public Block {
 public:
  FeedForward(Layer& layer, weights::MoeBlock block) {
    block.weights.folds = layer.folding.before(block.weights);
    weights_ = layer.weights.add(block);
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    add_where_it_lies(pass, pass.weights[weights_].block(x, x, pass.arithmetic), weights_);
  }
  bool has_state() const override { return false; }

 private:
  weights::Id<weights::MoeBlock> weights_;
};

// The catalog holds a block in the form in which it runs, since the host may compute a part of it.
weights::MoeBlock without_norm(weights::MoeBlock block) {
  block.norm_weight = {};
  return block;
}

// The block's result for rms(x) norm, without the residual.
Tensor emit_branch(const Pass& pass, const weights::MoeBlock& block, const Tensor& norm, const Tensor& x,
                   std::optional<BlockId> id) {
  const Tensor values = pass.program.value(x.shape[0], x.columns());
  pass.program.add(ResidualNorm{.x = x, .out = values, .weight = norm, .eps = block.eps});
  add_where_it_lies(pass, block.layer(values, values, pass.arithmetic), id);
  return values;
}

class FeedForwardBetweenNorms final : public Block {
 public:
  FeedForwardBetweenNorms(Layer& layer, const weights::MoeBlock& block, const FeedForwardStyle& style)
      : norm_(layer.weights.add(block.norm_weight)),
        weights_(layer.weights.add(without_norm(block))),
        residual_(layer, style.norm_after, style.ends_layer) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    residual_.emit(pass, emit_branch(pass, pass.weights[weights_], pass.weights[norm_], x, weights_), x);
  }
  bool has_state() const override { return false; }

 private:
  weights::Id<Tensor> norm_;
  weights::Id<weights::MoeBlock> weights_;
  NormedResidual residual_;
};

struct Dense {
  Projection gate;
  Projection up;
  Projection down;
  Tensor norm;

  // The form that MoeLayer::is_dense() describes, for which every back end has a path without routing.
  weights::MoeBlock block(ActivationKind activation, float eps, float residual_scale = 1) const {
    const auto bank = [](const Tensor& tensor) { return tensor ? tensor.repeat(0, 1) : Tensor{}; };
    const GateUp gate_up{bank(gate.weight), bank(up.weight), bank(gate.bias), bank(up.bias),
                         {activation},      gate.scale,      up.scale};
    return {{.router = bank(norm),
             .routing = {.top_k = 1},
             .experts = {gate_up, bank(down.weight), bank(down.bias), 0, down.scale}},
            norm,
            eps,
            residual_scale};
  }
};

Dense read_dense(Layer& layer, const FeedForwardStyle& style) {
  const Projection gate = layer.projection("ffn_gate", Checker::any, layer.hidden_size);
  return {
      gate, layer.projection("ffn_up", gate.weight.shape[0], layer.hidden_size),
      layer.projection("ffn_down", layer.hidden_size, gate.weight.shape[0]),
      layer.reader.floats(join_text(style.norm, ".weight"), {layer.hidden_size}, weights::Need::required)};
}

class FeedForwardBesideExperts final : public Block {
 public:
  FeedForwardBesideExperts(Layer& layer, const Dense& dense, const weights::MoeBlock& experts,
                           const FeedForwardStyle& style)
      : activation_(style.activation),
        eps_(layer.eps),
        experts_(layer.weights.add(without_norm(experts))),
        experts_norm_(layer.weights.add(experts.norm_weight)),
        after_dense_(layer.floats("post_ffw_norm_1.weight", {layer.hidden_size})),
        after_experts_(layer.floats("post_ffw_norm_2.weight", {layer.hidden_size})),
        residual_(layer, style.norm_after, style.ends_layer) {
    if (layer.adapters.touches({dense.gate, dense.up, dense.down})) {
      adapted_.emplace(AdaptedGateUp(layer, dense.gate, dense.up, style), PlainProjection(layer, dense.down));
      return;
    }
    gate_ = layer.weights.add(weights::Projections{dense.gate});
    up_ = layer.weights.add(weights::Projections{dense.up});
    down_ = layer.weights.add(weights::Projections{dense.down});
    norm_ = layer.weights.add(dense.norm);
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    const weights::Catalog& weights = pass.weights;
    const Tensor first = emit_dense(pass, x);
    const Tensor second = emit_branch(pass, weights[experts_], weights[experts_norm_], x, experts_);
    residual_.emit(pass, {first, after_dense_}, {second, after_experts_}, x);
  }
  bool has_state() const override { return false; }

 private:
  Tensor emit_dense(const Pass& pass, const Tensor& x) const {
    if (adapted_) return adapted_->second.emit(pass, adapted_->first.emit(pass, x));
    const weights::Catalog& weights = pass.weights;
    const Dense dense{weights[gate_].front(), weights[up_].front(), weights[down_].front(), weights[norm_]};
    return emit_branch(pass, dense.block(activation_, eps_), dense.norm, x, std::nullopt);
  }

  ActivationKind activation_;
  float eps_;
  std::optional<std::pair<AdaptedGateUp, PlainProjection>> adapted_;  // in the place of the next four
  weights::Id<weights::Projections> gate_;
  weights::Id<weights::Projections> up_;
  weights::Id<weights::Projections> down_;
  weights::Id<Tensor> norm_;
  weights::Id<weights::MoeBlock> experts_;
  weights::Id<Tensor> experts_norm_;
  weights::Id<Tensor> after_dense_;
  weights::Id<Tensor> after_experts_;
  NormedResidual residual_;
};

}  // namespace

BlockPointer feed_forward(Layer& layer, const FeedForwardStyle& style) {
  const Dense dense = read_dense(layer, style);
  if (layer.adapters.touches({dense.gate, dense.up, dense.down}))
    return adapted_feed_forward(layer, dense.gate, dense.up, style);
  const weights::MoeBlock block = dense.block(style.activation, layer.eps, layer.residual_scale);
  if (style.norm_after != nullptr) return std::make_shared<FeedForwardBetweenNorms>(layer, block, style);
  return std::make_shared<FeedForward>(layer, block);
}

BlockPointer feed_forward_beside_experts(Layer& layer, const FeedForwardStyle& style) {
  const Dense dense = read_dense(layer, style);
  return std::make_shared<FeedForwardBesideExperts>(
      layer, dense,
      read_experts_with_router_norm(layer, {.norm = "pre_ffw_norm_2", .activation = style.activation}),
      style);
}

BlockPointer experts(Layer& layer, const ExpertStyle& style) {
  return std::make_shared<FeedForward>(layer, read_experts(layer.reader, layer.index, style));
}

}  // namespace gatefuse::blocks
