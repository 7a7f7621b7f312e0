// The feed-forward part of a layer, dense or with experts. Its weights may stay on the host.
#pragma once

#include "blocks/block.h"
#include "blocks/expert_weights.h"

namespace gatefuse::blocks {

struct FeedForwardStyle {
  const char* norm = "ffn_norm";
  ActivationKind activation = ActivationKind::swiglu;
  const char* norm_after = nullptr;
  bool ends_layer = false;  // with norm_after; see NormedResidual
};

BlockPointer feed_forward(Layer& layer, const FeedForwardStyle& style = {});
BlockPointer experts(Layer& layer, const ExpertStyle& style);
// Gemma 4's pair of a dense network and experts, whose sum goes through the style's norm_after. Only the
// experts may stay on the host.
BlockPointer feed_forward_beside_experts(Layer& layer, const FeedForwardStyle& style);

}  // namespace gatefuse::blocks
