// What is known of particular GPUs and drivers, beyond what they report. Most of it is llama.cpp's
// experience.
#pragma once

#include "backends/vulkan/api.h"

namespace gatefuse::vulkan {

inline constexpr uint32_t nvidia = 0x10DE;

struct Quirks {
  // Why cooperative matrices should not be the default, for everything or for attention. Empty if they
  // should.
  std::string_view against_matrices;
  std::string_view against_matrix_attention;
  uint32_t matrix_subgroup = 32;          // the size at which its matrix units work best
  bool exceeds_allocation_limit = false;  // it serves more than maxMemoryAllocationSize
  bool shares_host_memory = false;        // the host's available memory bounds its own
};

Quirks quirks_of(const Api& api, VkPhysicalDevice physical,
                 const std::vector<VkExtensionProperties>& extensions);

}  // namespace gatefuse::vulkan
