// The gated delta rule, a linear attention whose state has a fixed size, after a short convolution.
#pragma once

#include "blocks/block.h"

namespace gatefuse::blocks {

bool has_delta_rule(const Layer& layer);
BlockPointer delta_rule(Layer& layer);

}  // namespace gatefuse::blocks
