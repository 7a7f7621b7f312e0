// The feed-forward part of a layer, dense or with experts. Its weights may stay on the host.
#pragma once

#include "blocks/block.h"
#include "blocks/expert_weights.h"

namespace gatefuse::blocks {

struct FeedForwardStyle {
  const char* norm = "ffn_norm";
  ActivationKind activation = ActivationKind::swiglu;
  const char* norm_after = nullptr;
};

BlockPointer feed_forward(Layer& layer, const FeedForwardStyle& style = {});
BlockPointer experts(Layer& layer, const ExpertStyle& style);

}  // namespace gatefuse::blocks
