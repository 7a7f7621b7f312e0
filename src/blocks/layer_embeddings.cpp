#include "blocks/layer_embeddings.h"

#include <cmath>

namespace gatefuse::blocks {
namespace {

class LayerEmbedding final : public Block {
 public:
  LayerEmbedding(Layer& layer, int64_t size)
      : first_(layer.index * size),
        size_(size),
        gate_(layer, layer.projection("inp_gate", size, layer.hidden_size)),
        output_(layer, "proj", size, "post_norm", true) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    const Tensor gated = gate_.emit(pass, x);
    pass.program.add(GatedActivation{.gate = gated,
                                     .up = pass.layer_embeddings.slice(1, first_, size_),
                                     .out = gated,
                                     .activation = {ActivationKind::geglu}});
    output_.emit(pass, gated, x);
  }

  bool has_state() const override { return false; }

 private:
  int64_t first_;
  int64_t size_;
  PlainProjection gate_;
  OutputProjection output_;
};

Tensor read_table(Layer& whole, int64_t columns) {
  const Tensor embedding = whole.reader.packed("token_embd.weight", {Checker::any, whole.hidden_size});
  return whole.reader.packed("per_layer_token_embd.weight", {embedding.shape[0], columns});
}

}  // namespace

LayerEmbeddings::LayerEmbeddings(Layer& whole, int64_t layers, int64_t size)
    : layers_(layers),
      size_(size),
      // The norm undoes the projection's factor of 1 / sqrt(hidden size), which leaves its trace only in eps.
      eps_(whole.eps * static_cast<float>(whole.hidden_size)),
      table_(whole.weights.add(read_table(whole, columns()))),
      projection_(whole, whole.projection("per_layer_model_proj", columns(), whole.hidden_size)),
      norm_(whole.floats("per_layer_proj_norm.weight", {size})),
      scale_(whole.weights.add_constant(std::sqrt(static_cast<float>(size) / 2))) {}

// Each vector is (sqrt(size) table + rms(projection) norm) / sqrt(2).
void LayerEmbeddings::emit(const Pass& pass, const Tensor& x, const Tensor& out) const {
  const auto vectors = [&](const Tensor& rows) {
    return Tensor::dense(rows.data, Type::f32, {rows.shape[0] * layers_, size_});
  };
  pass.program.add(GatherRows{pass.weights[table_], pass.indices.ids, out});
  const Tensor projected = projection_.emit(pass, x);
  pass.program.add(ResidualNorm{.x = vectors(out),
                                .y = vectors(projected),
                                .eps = eps_,
                                .fusion = {.y_weight = pass.weights[norm_],
                                           .y_scale = 1 / std::sqrt(static_cast<float>(size_)),
                                           .x_scale = pass.weights[scale_]}});
}

BlockPointer layer_embedding(Layer& layer, int64_t size) {
  return std::make_shared<LayerEmbedding>(layer, size);
}

}  // namespace gatefuse::blocks
