// The gated delta rule, a linear attention whose state has a fixed size, after a short convolution.
#pragma once

#include "blocks/block.h"

namespace gatefuse::blocks {

struct DeltaStyle {
  // The value heads of a key head are neighbours, and joined tensors hold all rows of one key head together.
  bool grouped_heads = false;
  bool logistic_gate = false;  // in place of SiLU
};

bool has_delta_rule(const Layer& layer);
BlockPointer delta_rule(Layer& layer, DeltaStyle style = {});

}  // namespace gatefuse::blocks
