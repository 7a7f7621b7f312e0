#include "backend/backend.h"

#include <algorithm>

namespace gatefuse {

void choose_kernel_set(DeviceInfo& info, const DeviceOptions& options) {
  info.kernel_set = options.kernel_set.empty() ? info.kernel_sets.front() : options.kernel_set;
  if (std::find(info.kernel_sets.begin(), info.kernel_sets.end(), info.kernel_set) != info.kernel_sets.end())
    return;
  std::string known;
  for (const std::string& name : info.kernel_sets) known += join_text(known.empty() ? "" : ", ", name);
  fail(Status::unsupported, info.name, ": kernel_set: expected one of ", known, ", got '", info.kernel_set,
       "'");
}

}  // namespace gatefuse
