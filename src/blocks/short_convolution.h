// A causal convolution over a few tokens, with a linear gate before it and another after it.
#pragma once

#include "blocks/block.h"

namespace gatefuse::blocks {

BlockPointer short_convolution(Layer& layer);

}  // namespace gatefuse::blocks
