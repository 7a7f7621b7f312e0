// How a head that predicts further tokens (MTP) starts: it joins each token's embedding with the row that the
// token was drawn from.
#pragma once

#include "blocks/vocabulary.h"

namespace gatefuse::blocks {

class Join {
 public:
  // With several residual streams, which follow a row's plain part, each is joined on its own.
  Join(Layer& layer, int64_t streams);

  // Reads pass.source, whose rows may be x itself.
  void emit(const Pass& pass, const Embedding& embedding, const Tensor& x) const;

 private:
  int64_t hidden_;
  int64_t streams_;
  float eps_;
  weights::Id<Tensor> embedding_norm_;
  weights::Id<Tensor> source_norm_;
  weights::Id<weights::Projections> projection_;
  Transform transform_;
};

}  // namespace gatefuse::blocks
