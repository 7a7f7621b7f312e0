#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

// Adds the product of a small adapter to the result of the call, which has been queued without it. `has_x`
// promises that the call's last kernel lets the next one start only once x is written.
void launch_adapter(Launcher& launcher, const Linear& call, bool has_x);

}  // namespace gatefuse::cuda
