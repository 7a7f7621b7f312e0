// The two ends of a model: from token ids to the residual stream, and from that to logits.
#pragma once

#include "blocks/folding.h"

namespace gatefuse::blocks {

struct Embedding {
  weights::Id<Tensor> table;
  weights::Id<Tensor> scale;  // optional [1]
  Transform transform;

  void emit(const Pass& pass, const Tensor& x) const;
};

struct Head {
  weights::Id<Tensor> norm;
  weights::Id<Tensor> matrix;
  float eps = 0;
  float scale = 1;
  Transform transform;
  float cap = 0;                     // unless it is 0, each logit becomes cap tanh(logit / cap)
  weights::Id<Tensor> open_gates;    // with a cap
  weights::Id<Tensor> matrix_scale;  // optional [1]

  // The logits may be those of only the first tokens.
  void emit(const Pass& pass, const Tensor& x, const Tensor& logits) const;
};

// Both take the layer that stands for the tensors outside the layers.
Embedding read_embedding(Layer& whole, float scale);
Head read_head(Layer& whole, const Embedding& embedding, const char* norm);

}  // namespace gatefuse::blocks
