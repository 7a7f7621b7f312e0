// The fused operators as sequences of plain ones, for devices that do not take them whole.
#pragma once

#include "device/device.h"

namespace gatefuse {

// Visits what the device runs for a checked operation: the operation itself, or the steps of its plain form.
// Their temporaries lie at the start of the workspace, and each step gets the rest. Gives the bytes that the
// temporaries take. A plan passes no workspace.
size_t for_each_step(const DeviceInfo& device, const Operation& operation, const Execution& execution,
                     const StepVisitor& visit);

}  // namespace gatefuse
