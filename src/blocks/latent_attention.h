// Multi-head latent attention (MLA) with RoPE, over a paged cache of latents.
#pragma once

#include "blocks/block.h"
#include "blocks/rope.h"

namespace gatefuse::blocks {

struct LatentStyle {
  Rope rope;
  float score_factor = 1;  // beside 1 / sqrt(head size)
};

// Of the heads that a query has before they are folded into the latent. The last of it is rotated.
int latent_head_size(const weights::Reader& reader);

BlockPointer latent_attention(Layer& layer, const LatentStyle& style);

}  // namespace gatefuse::blocks
