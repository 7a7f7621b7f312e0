#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

// For a layer that is_dense. It returns the name of the way that it took.
const char* queue_dense_layer(Launcher& launcher, const MoeLayer& layer);

}  // namespace gatefuse::cuda
