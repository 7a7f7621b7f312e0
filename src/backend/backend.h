// How a back end presents its devices.
#pragma once

#include "backend/device.h"

namespace gatefuse {

struct Census {
  int devices = 0;
  std::string reason;     // why there are none
  bool emulated = false;  // all are software, which is opened only by name
};

struct Backend {
  const char* name;
  Census (*census)();
  std::unique_ptr<Device> (*open)(int index, const DeviceOptions& options);
};

// Sets info.kernel_set to the one asked for or the default. Throws if it is not among info.kernel_sets.
void choose_kernel_set(DeviceInfo& info, const DeviceOptions& options);

}  // namespace gatefuse
