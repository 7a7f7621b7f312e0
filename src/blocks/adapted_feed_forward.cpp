#include "blocks/adapted_feed_forward.h"

namespace gatefuse::blocks {
namespace {

class AdaptedFeedForward final : public Block {
 public:
  AdaptedFeedForward(Layer& layer, const Projection& gate, const Projection& up,
                     const FeedForwardStyle& style)
      : gate_up_(layer, gate, up, style),
        output_(layer, "ffn_down", gate.weight.shape[0], style.norm_after, style.ends_layer) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    output_.emit(pass, gate_up_.emit(pass, x), x);
  }
  bool has_state() const override { return false; }

 private:
  AdaptedGateUp gate_up_;
  OutputProjection output_;
};

}  // namespace

AdaptedGateUp::AdaptedGateUp(Layer& layer, const Projection& gate, const Projection& up,
                             const FeedForwardStyle& style)
    : activation_(style.activation), size_(gate.weight.shape[0]), inputs_(layer, {gate, up}, style.norm) {}

Tensor AdaptedGateUp::emit(const Pass& pass, const Tensor& x) const {
  const Tensor panel = inputs_.emit(pass, x);
  const Tensor gate = panel.slice(1, 0, size_);
  pass.program.add(GatedActivation{
      .gate = gate, .up = panel.slice(1, size_, size_), .out = gate, .activation = {activation_}});
  return gate;
}

BlockPointer adapted_feed_forward(Layer& layer, const Projection& gate, const Projection& up,
                                  const FeedForwardStyle& style) {
  return std::make_shared<AdaptedFeedForward>(layer, gate, up, style);
}

}  // namespace gatefuse::blocks
