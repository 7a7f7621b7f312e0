#include "blocks/short_convolution.h"

#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

class ShortConvolution final : public Block {
 public:
  explicit ShortConvolution(Layer& layer)
      : width_(layer.reader.integer("shortconv.l_cache", 2, widest_convolution)),
        inputs_(layer, {layer.projection("shortconv.in_proj", 3 * layer.hidden_size, layer.hidden_size)}),
        taps_(layer.floats("shortconv.conv.weight", {layer.hidden_size, width_})),
        output_(layer, "shortconv.out_proj", layer.hidden_size),
        past_(layer.state.add_recurrent({width_ - 1, layer.hidden_size})) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    const Indices& indices = pass.indices;
    const int64_t hidden = x.columns();
    const Tensor panel = inputs_.emit(pass, x);  // [gate before | gate after | values]
    const auto multiply = [&](const Tensor& rows, int64_t gate) {
      pass.program.add(GatedActivation{.gate = panel.slice(1, gate * hidden, hidden),
                                       .up = rows,
                                       .out = rows,
                                       .activation = {ActivationKind::bilinear}});
    };
    const Tensor values = panel.slice(1, 2 * hidden, hidden);
    const Tensor mixed = pass.program.value(x.shape[0], hidden);
    multiply(values, 0);
    pass.program.add(CausalConv{values, pass.weights[taps_], pass.state[past_], indices.recurrent(), mixed});
    multiply(mixed, 1);
    output_.emit(pass, mixed, x);
  }

  bool has_state() const override { return true; }

 private:
  int64_t width_;
  InputProjections inputs_;
  weights::Id<Tensor> taps_;
  OutputProjection output_;
  state::PartId past_;
};

}  // namespace

BlockPointer short_convolution(Layer& layer) { return std::make_shared<ShortConvolution>(layer); }

}  // namespace gatefuse::blocks
