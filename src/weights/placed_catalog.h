// Gets the weights to where their placement has them.
#pragma once

#include "weights/placement.h"

namespace gatefuse::weights {

// A catalog whose views are addresses on the device, but for the host's layers. A cached layer
// has its pool in the place of its banks.
struct PlacedCatalog : Catalog {
  std::vector<Handle> memory;
};

PlacedCatalog place(const Catalog& catalog, const Placement& placement, Device& device,
                    const Progress& progress);

}  // namespace gatefuse::weights
