// Measures what a device can read, copy and compute, for benchmarks to compare with.
#pragma once

#include "backends/vulkan/launcher.h"
#include "device/device.h"

namespace gatefuse::vulkan {

// `record` turns launches into what runs them on the device.
Limits measure_limits(Device& device, const Capabilities& capabilities, KernelSet set,
                      const std::function<Replay(std::span<const Launch>)>& record);

}  // namespace gatefuse::vulkan
