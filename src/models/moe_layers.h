// Single MoE layers of a GGUF file, for callers that run the rest of the model themselves.
#pragma once

#include "gguf/file.h"
#include "weights/moe_block.h"

namespace gatefuse::models {

// The layers of the model proper that have experts, in order: no leading dense layer, and none of the
// trailing ones that predict further tokens. Empty for a dense model. It works for any architecture.
std::vector<int> moe_layers(const gguf::File& file);
std::string ranges_text(const std::vector<int>& layers);  // "0 to 3, 5"

// Checked host views into the file, of the first MoE layer if none is named. Throws, naming the key or the
// tensor, Status::invalid_argument for a layer that has no experts, Status::unsupported for an architecture
// or a type that this build lacks, and Status::bad_file for a file that contradicts itself.
weights::MoeBlock load_moe_block(const gguf::File& file, std::optional<int> layer = {});

}  // namespace gatefuse::models
