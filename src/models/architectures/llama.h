#pragma once

#include "models/architecture.h"

namespace gatefuse::models {

// Attention with interleaved rotation, and then experts if the file counts any, or else a dense network.
void compose_as_llama(Composer& model, const blocks::ExpertStyle& style);

}  // namespace gatefuse::models
