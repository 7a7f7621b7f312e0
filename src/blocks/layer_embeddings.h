// Per-layer embeddings (PLE): a token has a short vector for each layer, which that layer gates and adds.
#pragma once

#include "blocks/projections.h"

namespace gatefuse::blocks {

// The vectors of all layers, which come from a table and from a projection of the token's embedding.
class LayerEmbeddings {
 public:
  LayerEmbeddings(Layer& whole, int64_t layers, int64_t size);

  int64_t columns() const { return layers_ * size_; }
  void emit(const Pass& pass, const Tensor& x, const Tensor& out) const;

 private:
  int64_t layers_;
  int64_t size_;
  float eps_;
  weights::Id<Tensor> table_;
  PlainProjection projection_;
  weights::Id<Tensor> norm_;
  weights::Id<Tensor> scale_;
};

// It takes its vector from the pass, and ends its layer.
BlockPointer layer_embedding(Layer& layer, int64_t size);

}  // namespace gatefuse::blocks
