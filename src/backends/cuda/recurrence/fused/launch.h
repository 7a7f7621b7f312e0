// The fused form of the delta rule.
#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda::delta {

const char* queue_fused(Launcher& launcher, const GatedDelta& operation);

}  // namespace gatefuse::cuda::delta
