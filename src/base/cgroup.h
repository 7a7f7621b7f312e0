// The limits of the process's cgroup, version 1 or 2, and of its ancestors. Each gives the tightest.
// `root` is put before every path that is read.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace gatefuse {

std::optional<double> cgroup_cpu_quota(const std::string& root = "");  // in CPUs
std::optional<size_t> cgroup_memory_limit(const std::string& root = "");

}  // namespace gatefuse
