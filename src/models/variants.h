// Variants of the architectures that only a key or a tensor's name tells of, and that would give wrong
// results.
#pragma once

#include "weights/reader.h"

namespace gatefuse::models {

// These throw Status::unsupported with the name. Other keys that are not read are no error, since converters
// write many that change nothing.
void refuse_weight_variants(const gguf::File& file);  // what concerns each layer on its own
void refuse_folded_weights(const gguf::File& file);   // for all who take weights out of the engine
void refuse_attention_variants(const weights::Reader& keys);
void refuse_soft_cap(const weights::Reader& keys, const char* name);
void refuse_other_windowed_heads(const weights::Reader& keys);

}  // namespace gatefuse::models
