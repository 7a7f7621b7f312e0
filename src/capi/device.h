#pragma once

#include <map>
#include <mutex>

#include "device/device.h"

namespace gatefuse::capi {

// The memory or the streams that a C caller knows only by address.
class Resources {
 public:
  void* keep(Handle handle);
  void release(void* address, const char* name);

 private:
  std::mutex mutex_;
  std::map<void*, Handle> handles_;
};

}  // namespace gatefuse::capi

struct gf_device {
  std::shared_ptr<gatefuse::Device> device;  // shared with loaded weights, and released last
  gatefuse::capi::Resources memory;
  gatefuse::capi::Resources streams;
  bool is_automatic = false;  // the caller did not name it
};
