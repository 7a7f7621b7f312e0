// Variants of the architectures that only a key or a tensor's name tells of, and that would give wrong
// results.
#pragma once

#include "gguf/file.h"

namespace gatefuse::model {

// Both throw Status::unsupported with the name. Other keys that are not read are no error, since converters
// write many that change nothing.
void refuse_weight_variants(const gguf::File& file);  // what concerns each layer on its own
void refuse_model_variants(const gguf::File& file);   // those, and what concerns attention

}  // namespace gatefuse::model
