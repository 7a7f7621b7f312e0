#include "base/host.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/cgroup.h"

namespace gatefuse {

std::string host_processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  utsname system{};
  return uname(&system) == 0 ? std::string(system.machine) + " processor" : "processor";
}

size_t host_memory_bytes(const std::string& root) {
  const auto installed =
      static_cast<size_t>(std::max(sysconf(_SC_PHYS_PAGES), 0L) * std::max(sysconf(_SC_PAGESIZE), 0L));
  const size_t limit = cgroup_memory_limit(root).value_or(installed);
  return installed != 0 ? std::min(installed, limit) : limit;
}

size_t host_available_bytes() {
  constexpr std::string_view key = "MemAvailable:";
  std::ifstream file("/proc/meminfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key))
      return std::min<size_t>(std::stoull(line.substr(key.size())) * 1024, host_memory_bytes());
  }
  return host_memory_bytes();
}

size_t host_cache_bytes() {
  size_t largest = 0;
  for (int index = 0;; ++index) {
    std::ifstream file("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) + "/size");
    size_t kibibytes = 0;
    if (!(file >> kibibytes)) return largest;
    largest = std::max(largest, kibibytes * 1024);
  }
}

}  // namespace gatefuse
