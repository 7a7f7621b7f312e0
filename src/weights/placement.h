// Which weights lie on the device and which stay on the host, and getting them there.
#pragma once

#include "weights/catalog.h"

namespace gatefuse::weights {

struct Placement {
  size_t host_layers = 0;  // the first layers, whose feed-forward blocks run on the CPU
  size_t device_weight_bytes = 0;
  size_t host_weight_bytes = 0;
  size_t visit_bytes = 0;  // room for one of the host's blocks, if long steps bring them over

  size_t device_bytes() const { return device_weight_bytes + visit_bytes; }
};

struct PlacementWishes {
  size_t room = 0;                 // on the device
  std::optional<int> host_layers;  // by default, the fewest that make the rest fit the room
  int visiting_tokens = 0;         // the most in a step that may bring a block over; 0 rules visits out
  int threads = 1;
};

// The result may need more than the room. Throws Status::out_of_memory if the device's driver cannot allocate
// one of the weights.
Placement plan_placement(const Catalog& catalog, const DeviceInfo& device, const PlacementWishes& wishes);

// Gets the bytes done and their total.
using Progress = std::function<void(size_t done, size_t total)>;

// A catalog whose views are addresses on one device, but for the host's layers.
struct PlacedCatalog : Catalog {
  std::vector<Handle> memory;
};

PlacedCatalog place(const Catalog& catalog, const Placement& placement, Device& device,
                    const Progress& progress);

}  // namespace gatefuse::weights
