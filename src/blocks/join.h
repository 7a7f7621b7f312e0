// How a head that predicts further tokens (MTP) starts: it joins each token's embedding with the row that the
// token was drawn from.
#pragma once

#include "blocks/vocabulary.h"

namespace gatefuse::blocks {

// These blocks fill x from pass.source, whose rows may be x itself.

// With several residual streams, which are the second half of a row, each is joined on its own.
BlockPointer join(Layer& layer, const Embedding& embedding, int64_t streams);
// For Gemma 4's assistant, which is narrower than its model, and widens its own rows to take them in again.
BlockPointer narrowing_join(Layer& whole, const Embedding& embedding);

}  // namespace gatefuse::blocks
