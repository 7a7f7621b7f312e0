#pragma once

#include "device/backend.h"

namespace gatefuse::vulkan {

Backend backend();

// vkGetInstanceProcAddr, without Vulkan's types.
using Loader = void (*(*)(void* instance, const char* name))();

// An engine's own handles, which must outlive the device that is made of them.
struct EngineHandles {
  Loader loader = nullptr;  // null for the system's
  void* instance = nullptr;
  void* physical_device = nullptr;
  void* device = nullptr;
  void* queue = nullptr;
  uint32_t queue_family = 0;
  // Whether the engine has enabled the features of these kernel sets.
  bool dot = false;
  bool matrix = false;
};

std::unique_ptr<Device> adopt_device(const EngineHandles& handles, const DeviceOptions& options);

// Opens the best device of another loader than the system's, as often as it is called.
using Opener = std::function<std::unique_ptr<Device>(const DeviceOptions&)>;
Opener opener_through(Loader loader);

}  // namespace gatefuse::vulkan
