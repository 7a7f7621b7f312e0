// What is particular to Linux. posix/ has the rest.
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <vector>

#include "base/cgroup.h"
#include "base/cpu_allowance.h"
#include "base/cpu_features.h"
#include "base/file_pages.h"
#include "base/host.h"
#include "base/shared_library.h"

namespace gatefuse {
namespace {

int affinity_count() {
  std::vector<cpu_set_t> sets(16);  // one holds only 1024 CPUs
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, sets.data()) == 0) return CPU_COUNT_S(bytes, sets.data());
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

int cpu_allowance() {
  double count = affinity_count();
  // Rounded down: a team that outruns its quota is stopped for the rest of each period.
  if (const std::optional<double> quota = cgroup_cpu_quota()) count = std::min(count, *quota);
  return std::max(static_cast<int>(count), 1);
}

bool system_grants_tiles() {
#ifdef __x86_64__
  constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int tile_data = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

bool cpu_has_neon_dot_products() {
#ifdef __aarch64__
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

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

void evict_file_pages(std::span<const std::byte> range) {
  constexpr int page_out = 21;  // MADV_PAGEOUT, which the headers of an old glibc lack
  if (!is_in_mapped_file(range.data())) return;
  const size_t before = reinterpret_cast<uintptr_t>(range.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(range.data()) - before, before + range.size(), page_out);
}

void* find_vulkan_entry() {
  return find_library_symbol({"libvulkan.so.1", "libvulkan.so"}, "vkGetInstanceProcAddr");
}

}  // namespace gatefuse
