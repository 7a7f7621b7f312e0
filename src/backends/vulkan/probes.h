// Measures what a device can read, copy and compute, for benchmarks to compare with.
#pragma once

#include "backends/vulkan/launcher.h"
#include "device/device.h"

namespace gatefuse::vulkan {

// Turns launches into what runs them on the device.
using Recorder = std::function<Replay(std::span<const Launch>)>;

// Vulkan does not say which lane holds which element of a matrix. This finds out what the kernels rely on.
void probe_layouts(Device& device, Capabilities& capabilities, const Recorder& record);

Limits measure_limits(Device& device, const Capabilities& capabilities, KernelSet set,
                      const Recorder& record);

}  // namespace gatefuse::vulkan
