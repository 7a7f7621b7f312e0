// Measures what a device can read, copy and compute, for benchmarks to compare with.
#pragma once

#include "backends/vulkan/launcher.h"
#include "device/device.h"

namespace gatefuse::vulkan {

// `record` turns launches into what runs them on the device.
// Whether the elements of matrices of this shape lie as direct_matrix.comp needs them. Vulkan does not say.
bool has_direct_layout(Device& device, const Capabilities& capabilities,
                       const std::function<Replay(std::span<const Launch>)>& record);

Limits measure_limits(Device& device, const Capabilities& capabilities, KernelSet set,
                      const std::function<Replay(std::span<const Launch>)>& record);

}  // namespace gatefuse::vulkan
