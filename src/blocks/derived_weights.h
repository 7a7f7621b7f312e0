// Weights that a file holds in another form than the operators take. They are rewritten in host memory once,
// which spares every step a launch. A file without data gives only their shapes.
#pragma once

#include "blocks/block.h"
#include "blocks/expert_weights.h"

namespace gatefuse::blocks {

struct RowRange {
  int64_t first;
  int64_t count;
};

// The rows lie in equal groups. This takes the first range from every group, then the second, and so on.
Projection sort_grouped_rows(Layer& layer, Projection projection, int64_t groups,
                             std::initializer_list<RowRange> ranges);

// For a router that reads rms(x) ffn_gate_inp.scale / sqrt(hidden size), where the experts have the style's
// norm. Its matrix takes in the ratio of the two, so that one norm serves both.
weights::MoeBlock read_experts_with_router_norm(Layer& layer, const ExpertStyle& style);

}  // namespace gatefuse::blocks
