#pragma once

#include <vector>

#include "backends/cpu/kernel_set.h"

namespace gatefuse::cpu {

// Those that this CPU runs, the fastest first. The variable GATEFUSE_CPU_LEVEL names the highest allowed.
std::vector<KernelSet> usable_kernel_sets();

}  // namespace gatefuse::cpu
