// Which kernel sets a device has, and which of them is its default.
#pragma once

#include "backends/vulkan/hardware.h"
#include "device/device.h"

namespace gatefuse::vulkan {

// Sets info.kernel_sets and info.kernel_set_reason.
void list_kernel_sets(const Hardware& hardware, DeviceInfo& info);

KernelSet kernel_set_named(std::string_view name);

}  // namespace gatefuse::vulkan
