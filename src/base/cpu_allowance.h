// How many CPUs this process may keep busy.
#pragma once

#include <optional>
#include <string>

namespace gatefuse {

// The least of the calling thread's affinity and the cgroup quota, and at least 1.
int cpu_allowance();

// The tightest CPU quota, in CPUs, of the process's cgroup (version 1 or 2) and its ancestors.
// `root` is put before every path that is read.
std::optional<double> cgroup_cpu_quota(const std::string& root = "");

}  // namespace gatefuse
