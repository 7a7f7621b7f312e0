// The one list of architectures.
#pragma once

#include "models/architecture.h"

namespace gatefuse::models {

enum class Use { whole, experts };

std::vector<const Architecture*> architectures(Use use);  // those that serve it, by name
// Throws Status::unsupported, with the list, if the file's is not among them.
const Architecture& architecture_of(const gguf::File& file, Use use);

// Throws Status::unsupported for a key that would change the model's result and is not applied.
void refuse_model_variants(const gguf::File& file);

// Checked host views into the file. Throws Status::unsupported for an architecture, a variant or a type that
// this build lacks, and Status::bad_file for a file that contradicts itself.
Model read_model(const gguf::File& file, std::span<const blocks::Lora> adapter = {});

}  // namespace gatefuse::models
