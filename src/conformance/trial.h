// Runs one problem on one device.
#pragma once

#include "conformance/case.h"
#include "conformance/conformance.h"
#include "conformance/placement.h"

namespace gatefuse::conformance {

// Fills in the verdict and the kernel, and throws at a fault other than a wrong value. `open` gives the same
// device with other options.
void run_trial(Problem& problem, Property property, Queue queue, const DeviceOpener& open, Result& result);

}  // namespace gatefuse::conformance
