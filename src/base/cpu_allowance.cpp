#include "base/cpu_allowance.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "base/cgroup.h"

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

}  // namespace

int cpu_allowance() {
  double count = affinity_count();
  // Rounded down: a team that outruns its quota is stopped for the rest of each period.
  if (const std::optional<double> quota = cgroup_cpu_quota()) count = std::min(count, *quota);
  return std::max(static_cast<int>(count), 1);
}

}  // namespace gatefuse
