// The GPU's side of device/relay.h. Both queue nothing for a layer without a relay.
#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

// Between the routing, whose dense results it takes, and the experts. It fills the layer's places and banks.
void launch_question(Launcher& launcher, const MoeLayer& layer, const Tensor& ids, const Tensor& weights);
// After the experts.
void launch_collection(Launcher& launcher, const MoeLayer& layer);

}  // namespace gatefuse::cuda
