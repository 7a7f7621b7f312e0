#include "base/cgroup.h"

#include <fstream>
#include <sstream>

namespace gatefuse {
namespace {

bool lists(const std::string& names, const std::string& controller) {
  return ("," + names + ",").find("," + controller + ",") != std::string::npos;
}

// Lines of /proc/self/cgroup are "id:controllers:path". Version 2 has no controllers there.
std::optional<std::string> own_group(const std::string& root, const std::string& controller, bool unified) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (unified ? controllers.empty() : lists(controllers, controller)) return line.substr(second + 1);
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

// No limit is "max" in version 2, and nearly 2^63 in version 1.
std::optional<size_t> memory_in(const std::string& folder, bool unified) {
  int64_t bytes = 0;
  std::ifstream(folder + (unified ? "/memory.max" : "/memory.limit_in_bytes")) >> bytes;
  return bytes > 0 && bytes < int64_t{1} << 62 ? std::optional<size_t>(bytes) : std::nullopt;
}

// The group's path below a mount that shows the hierarchy from `top` down, as a container's does.
std::string below(const std::string& top, const std::string& group) {
  if (top == "/") return group;
  return (group + "/").starts_with(top + "/") ? group.substr(top.size()) : "";
}

template <class Limit>
Limit tightest_limit(const std::string& root, const std::string& controller,
                     Limit (*limit_in)(const std::string& folder, bool unified)) {
  Limit tightest;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // A line is "id parent device top mount-point options... - type source options".
  for (std::string line; std::getline(mounts, line);) {
    const size_t dash = line.find(" - ");
    if (dash == std::string::npos) continue;
    std::string unused, top, mount_point, type, options;
    std::istringstream(line) >> unused >> unused >> unused >> top >> mount_point;
    std::istringstream(line.substr(dash + 3)) >> type >> unused >> options;
    const bool unified = type == "cgroup2";
    if (!unified && !(type == "cgroup" && lists(options, controller))) continue;
    const std::optional<std::string> group = own_group(root, controller, unified);
    if (!group) continue;
    for (std::string path = below(top, *group);; path.erase(path.rfind('/'))) {
      const Limit limit = limit_in(root + mount_point + path, unified);
      if (limit && (!tightest || *limit < *tightest)) tightest = limit;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return tightest;
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const std::string& root) {
  return tightest_limit(root, "cpu", quota_in);
}

std::optional<size_t> cgroup_memory_limit(const std::string& root) {
  return tightest_limit(root, "memory", memory_in);
}

}  // namespace gatefuse
