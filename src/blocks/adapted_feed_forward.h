// Dense feed-forward layers with an adapter. The fused operator has no place for side products.
#pragma once

#include "blocks/feed_forward.h"
#include "blocks/projections.h"

namespace gatefuse::blocks {

// activation(gate, up) of rms(x) norm.
class AdaptedGateUp {
 public:
  AdaptedGateUp(Layer& layer, const Projection& gate, const Projection& up, const FeedForwardStyle& style);
  Tensor emit(const Pass& pass, const Tensor& x) const;

 private:
  ActivationKind activation_;
  int64_t size_;
  InputProjections inputs_;
};

BlockPointer adapted_feed_forward(Layer& layer, const Projection& gate, const Projection& up,
                                  const FeedForwardStyle& style);

}  // namespace gatefuse::blocks
