// How many CPUs this process may keep busy.
#pragma once

namespace gatefuse {

// The least of the calling thread's affinity and the cgroup quota, and at least 1.
int cpu_allowance();

}  // namespace gatefuse
