#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

// Adds the product of a small adapter to the result of the call, which has been queued without it.
void launch_adapter(Launcher& launcher, const Linear& call);

}  // namespace gatefuse::cuda
