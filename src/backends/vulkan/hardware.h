// What a physical device offers, and what of it this build can use.
#pragma once

#include <string>

#include "backends/vulkan/api.h"
#include "backends/vulkan/capabilities.h"
#include "backends/vulkan/quirks.h"

namespace gatefuse::vulkan {

struct Hardware {
  Hardware(const Api& api, VkPhysicalDevice physical);

  bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  bool uses_host_memory() const {
    return is_software() || properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  }
  size_t memory_bytes() const { return memory.memoryHeaps[tensor_heap].size; }
  // Creates a device with its queues, and with the features of every set that has no obstacle.
  Owned<VkDevice> create_device(const Api& api) const;

  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceMemoryProperties memory{};
  std::vector<VkQueueFamilyProperties> queue_families;
  uint32_t queue_family = 0;
  uint32_t copy_family = 0;  // of the copy engine; the same if there is none
  std::string description;
  Capabilities capabilities;
  Quirks quirks;
  uint32_t tensor_heap = 0;
  VkDeviceSize largest_buffer = 0;
  size_t largest_allocation = SIZE_MAX;
  bool has_budget = false;
  bool has_timelines = false;  // semaphores that count
  bool portability_subset = false;
  bool fast_dot = false;  // dot products are instructions, and not emulated

  // Each is empty if there is none.
  std::string obstacle;
  std::string dot_obstacle;
  std::string matrix_obstacle;
};

}  // namespace gatefuse::vulkan
