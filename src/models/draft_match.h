// Whether a file of drafts belongs to a model. The checks throw Status::invalid_argument with the cause.
#pragma once

#include "gguf/file.h"

namespace gatefuse::models {

void require_same_vocabulary(const gguf::File& model, const gguf::File& drafter);
void require_head_of(const gguf::File& model, const gguf::File& head);
void require_assistant_of(const gguf::File& model, const gguf::File& assistant);

}  // namespace gatefuse::models
