// How a back end presents its devices.
#pragma once

#include "device/device.h"

namespace gatefuse {

struct Census {
  int devices = 0;
  std::string reason;    // why there are none
  std::string unusable;  // why hardware that is there is not among them
  int emulated = 0;      // the last ones are software, which is opened only by name
};

struct Backend {
  const char* name;
  Census (*census)();
  std::unique_ptr<Device> (*open)(int index, const DeviceOptions& options);
};

// Fills in what the options decide. Throws if their kernel set is not among info.kernel_sets.
void apply_options(DeviceInfo& info, const DeviceOptions& options);

}  // namespace gatefuse
