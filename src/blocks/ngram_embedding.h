// Embeds the n-grams that end at a token, by their hashes, and adds the result to each residual stream. The
// table takes tens of gigabytes, so it stays in its file.
#pragma once

#include "blocks/streams.h"

namespace gatefuse::blocks {

// The layer that starts with it, if any does.
std::optional<int> ngram_layer(const weights::Reader& keys, int layers);

// It reads the streams under the norm ple_norm_query.
BlockPointer ngram_embedding(Layer& whole, Layer& layer, const Streams& streams,
                             weights::Id<Tensor> next_norm);

}  // namespace gatefuse::blocks
