// How many CPUs this process may keep busy.
#pragma once

namespace gatefuse {

// At least 1. It follows the affinity and, on Linux, the cgroup's quota. On macOS it is the fast cores.
int cpu_allowance();

}  // namespace gatefuse
