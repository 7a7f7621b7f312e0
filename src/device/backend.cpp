#include "device/backend.h"

#include <algorithm>

namespace gatefuse {

void apply_options(DeviceInfo& info, const DeviceOptions& options) {
  info.passed_over = options.passed_over;
  info.kernel_set = options.kernel_set.empty() ? info.kernel_sets.front() : options.kernel_set;
  if (std::find(info.kernel_sets.begin(), info.kernel_sets.end(), info.kernel_set) != info.kernel_sets.end())
    return;
  std::string known;
  for (const std::string& name : info.kernel_sets) known += join_text(known.empty() ? "" : ", ", name);
  fail(Status::unsupported, info.name, ": kernel_set: expected one of ", known, ", got '", info.kernel_set,
       "'");
}

}  // namespace gatefuse
