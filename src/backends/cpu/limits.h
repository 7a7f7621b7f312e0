#pragma once

#include "backends/cpu/kernel_set.h"
#include "base/thread_pool.h"
#include "device/device.h"

namespace gatefuse::cpu {

// The best of several tries, on all of the pool's threads.
Limits measure_limits(Device& device, const KernelSet& kernels, ThreadPool& pool);

}  // namespace gatefuse::cpu
