#pragma once

#include <vector>

#include "backends/cpu/kernel_set.h"

namespace gatefuse::cpu {

// Those that this CPU runs, the fastest first.
std::vector<const KernelSet*> usable_kernel_sets();

}  // namespace gatefuse::cpu
