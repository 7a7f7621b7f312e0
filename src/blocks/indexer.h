// The indexer of block-sparse attention, which chooses the blocks of neighbouring keys that each query sees.
#pragma once

#include "blocks/attention.h"

namespace gatefuse::blocks {

// Null for a layer whose blocks have no size. It then sees all keys, as it does in llama.cpp.
std::shared_ptr<const KeyChoice> indexer(Layer& layer, Rope rope);

}  // namespace gatefuse::blocks
