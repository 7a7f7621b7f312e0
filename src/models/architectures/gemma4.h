#pragma once

#include "models/architecture.h"

namespace gatefuse::models {

inline constexpr std::string_view gemma4_assistant = "gemma4-assistant";

// Gemma 4's MTP head. It has a few narrow layers, which read the last caches of their model and keep none.
void compose_gemma4_assistant(Composer& model, const Model& target);

}  // namespace gatefuse::models
