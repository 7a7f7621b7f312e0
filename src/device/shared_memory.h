// For a GPU whose memory may be the host's own, although it takes no host pointers.
#pragma once

#include "device/device.h"

namespace gatefuse {

class MayShareMemory {
 public:
  virtual ~MayShareMemory() = default;
  virtual bool shares_memory() const = 0;
};

inline bool shares_memory(const Device& device) {
  const auto* gpu = dynamic_cast<const MayShareMemory*>(&device);
  return gpu != nullptr && gpu->shares_memory();
}

}  // namespace gatefuse
