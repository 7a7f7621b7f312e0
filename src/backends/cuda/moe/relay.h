// The GPU's side of device/relay.h, and copies of experts from the host.
#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

// These two queue nothing for a layer without a relay. This one goes between the routing, whose dense results
// it takes, and the experts. It fills the layer's places and banks.
void launch_question(Launcher& launcher, const MoeLayer& layer, const Tensor& ids, const Tensor& weights);
// After the experts.
void launch_collection(Launcher& launcher, const MoeLayer& layer);

// For a runtime without batches of copies. The copy engine then pauses between pieces, and a kernel does not.
void launch_gather(Launcher& launcher, std::span<const Copy> copies);

}  // namespace gatefuse::cuda
