// A Vulkan instance of our own, and the devices in it that can run the shaders.
#pragma once

#include "backends/vulkan/hardware.h"

namespace gatefuse::vulkan {

// Throws if no loader is installed.
PFN_vkGetInstanceProcAddr system_loader();

struct Instance {
  // Throws the reason if there is no device at all.
  explicit Instance(PFN_vkGetInstanceProcAddr loader);

  Owned<VkInstance> handle;
  Api api;
  std::vector<Hardware> devices;  // discrete GPUs first, and software last
  std::string obstacles;          // why the others cannot
};

}  // namespace gatefuse::vulkan
