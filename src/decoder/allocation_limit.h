// Some Vulkan drivers limit one allocation to 2 or 4 GiB, however much memory is free.
#pragma once

#include "decoder/placement.h"

namespace gatefuse::decoder {

// Throws Status::out_of_memory, with what to do, if the placement needs a larger allocation than the
// device's.
void check_allocation_limit(const Model& model, const Capacity& capacity, const Placement& placement,
                            size_t workspace_bytes, const DeviceInfo& device);

}  // namespace gatefuse::decoder
