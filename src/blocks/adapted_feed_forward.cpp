// A dense feed-forward layer with an adapter. The fused operator has no place for side products.
#include "blocks/feed_forward.h"
#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

class AdaptedFeedForward final : public Block {
 public:
  AdaptedFeedForward(Layer& layer, const Projection& gate, const Projection& up,
                     const FeedForwardStyle& style)
      : activation_(style.activation),
        size_(gate.weight.shape[0]),
        inputs_(layer, {gate, up}, style.norm),
        output_(layer, "ffn_down", size_, style.norm_after, style.ends_layer) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    const Tensor panel = inputs_.emit(pass, x);
    const Tensor gate = panel.slice(1, 0, size_);
    pass.program.add(GatedActivation{
        .gate = gate, .up = panel.slice(1, size_, size_), .out = gate, .activation = {activation_}});
    output_.emit(pass, gate, x);
  }
  bool has_state() const override { return false; }

 private:
  ActivationKind activation_;
  int64_t size_;
  InputProjections inputs_;
  OutputProjection output_;
};

}  // namespace

BlockPointer adapted_feed_forward(Layer& layer, const Projection& gate, const Projection& up,
                                  const FeedForwardStyle& style) {
  return std::make_shared<AdaptedFeedForward>(layer, gate, up, style);
}

}  // namespace gatefuse::blocks
