// Which weights lie on the device and which stay on the host, and getting them there.
#pragma once

#include "decoder/buffers.h"

namespace gatefuse::decoder {

struct Placement {
  size_t host_layers = 0;  // the first layers, whose feed-forward blocks run on the CPU
  size_t device_weight_bytes = 0;
  size_t host_weight_bytes = 0;
  size_t state_bytes = 0;
  size_t other_bytes = 0;  // activations and the workspace
  size_t visit_bytes = 0;  // room for one of the host's blocks, if long passes bring them over

  size_t device_bytes() const { return device_weight_bytes + state_bytes + other_bytes + visit_bytes; }
  std::string text(const Model& model, const DeviceInfo& device) const;
};

// What a pass of any size needs.
size_t workspace_bytes(const Model& model, const Capacity& capacity, Arithmetic arithmetic,
                       const Device& device);

struct DoesNotFit : Error {
  explicit DoesNotFit(const std::string& sizes) : Error(Status::out_of_memory, sizes) {}
};

// Without `host_layers`, takes the fewest that make the rest fit. Allocates nothing, and throws
// DoesNotFit with the sizes. A `budget` of 0 is the device's free memory.
Placement plan_placement(const Model& model, const Capacity& capacity, Arithmetic arithmetic,
                         const Device& device, int threads, std::optional<int> host_layers, size_t budget);

// Gets the bytes done and their total.
using Progress = std::function<void(size_t done, size_t total)>;

// Uploads the weights, and points the model's views at the copies, which the result owns.
std::vector<Handle> place_weights(Model& model, const Placement& placement, Device& device,
                                  const Progress& progress);

}  // namespace gatefuse::decoder
