// Turns attention and the delta rule into stages of the layers kernel.
#pragma once

#include <optional>

#include "backends/cuda/layers/stages.h"
#include "ops/cached_attention.h"
#include "ops/gated_delta.h"
#include "ops/qk_norm_rope.h"

namespace gatefuse::cuda::layers {

// A row of floats, and its place in the mail.
struct Posted {
  Tensor row;
  int place;

  // Of a view of one token's heads or values, which lie `step` floats apart. Absent if it is not in the row.
  int place_of(const Tensor& view, int64_t step) const;
};

// Both read `panel` and write all of `mixed`. They give nothing if the kernel cannot serve.
std::optional<Attention> attention_of(const QkNormRope& rotation, const CachedAttention& call,
                                      const Posted& panel, const Posted& mixed, int blocks);
std::optional<Delta> delta_of(const GatedDelta& call, const Posted& panel, const Posted& mixed, int blocks);

}  // namespace gatefuse::cuda::layers
