#include "base/cpu_allowance.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace gatefuse {
namespace {

int affinity_count() {
#ifdef __linux__
  std::vector<cpu_set_t> sets(16);  // one holds only 1024 CPUs
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, sets.data()) == 0) return CPU_COUNT_S(bytes, sets.data());
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

bool lists_cpu(const std::string& names) { return ("," + names + ",").find(",cpu,") != std::string::npos; }

// Lines of /proc/self/cgroup are "id:controllers:path". Version 2 has no controllers there.
std::optional<std::string> own_group(const std::string& root, bool unified) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (unified ? controllers.empty() : lists_cpu(controllers)) return line.substr(second + 1);
  }
  return std::nullopt;
}

// No limit is "max" in version 2 and -1 in version 1.
std::optional<double> quota_in(const std::string& folder, bool unified) {
  double quota = 0;
  double period = 0;
  if (unified) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

// The group's path below a mount that shows the hierarchy from `top` down, as a container's does.
std::string below(const std::string& top, const std::string& group) {
  if (top == "/") return group;
  return (group + "/").starts_with(top + "/") ? group.substr(top.size()) : "";
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const std::string& root) {
  std::optional<double> tightest;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // A line is "id parent device top mount-point options... - type source options".
  for (std::string line; std::getline(mounts, line);) {
    const size_t dash = line.find(" - ");
    if (dash == std::string::npos) continue;
    std::string unused, top, mount_point, type, options;
    std::istringstream(line) >> unused >> unused >> unused >> top >> mount_point;
    std::istringstream(line.substr(dash + 3)) >> type >> unused >> options;
    const bool unified = type == "cgroup2";
    if (!unified && !(type == "cgroup" && lists_cpu(options))) continue;
    const std::optional<std::string> group = own_group(root, unified);
    if (!group) continue;
    for (std::string path = below(top, *group);; path.erase(path.rfind('/'))) {
      const std::optional<double> quota = quota_in(root + mount_point + path, unified);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return tightest;
}

int cpu_allowance() {
  double count = affinity_count();
  // Rounded down: a team that outruns its quota is stopped for the rest of each period.
  if (const std::optional<double> quota = cgroup_cpu_quota()) count = std::min(count, *quota);
  return std::max(static_cast<int>(count), 1);
}

}  // namespace gatefuse
