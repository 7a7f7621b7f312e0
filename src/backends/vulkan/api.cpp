#include "backends/vulkan/api.h"

#include <algorithm>

namespace gatefuse::vulkan {

Api::Api(PFN_vkGetInstanceProcAddr loader, VkInstance instance) {
  const auto find = [&](const char* name) {
    const PFN_vkVoidFunction function = loader(instance, name);
    if (function == nullptr)
      fail(Status::unsupported, "vulkan: the instance lacks ", name, ", of Vulkan 1.2");
    return function;
  };
#define GATEFUSE_VULKAN_FIND(name) name = reinterpret_cast<PFN_vk##name>(find("vk" #name));
  GATEFUSE_VULKAN_FUNCTIONS(GATEFUSE_VULKAN_FIND)
#undef GATEFUSE_VULKAN_FIND
  GetMatrixProperties = reinterpret_cast<decltype(GetMatrixProperties)>(
      loader(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
}

void check(VkResult result, std::string_view action) {
  if (result >= VK_SUCCESS) return;
  const auto give_up = [&](Status status, std::string_view reason) {
    fail(status, "vulkan: cannot ", action, ": ", reason);
  };
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) give_up(Status::out_of_memory, "the device is out of memory");
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY) give_up(Status::out_of_memory, "the host is out of memory");
  if (result == VK_ERROR_TOO_MANY_OBJECTS)
    give_up(Status::out_of_memory, "the driver allows no more objects");
  if (result == VK_ERROR_DEVICE_LOST)
    give_up(Status::device_error, "the device is lost; close it and open it again");
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) give_up(Status::unsupported, "no Vulkan driver is installed");
  if (result == VK_ERROR_INITIALIZATION_FAILED)
    give_up(Status::device_error, "the driver failed to initialize");
  give_up(Status::device_error, join_text("the driver returned VkResult ", static_cast<int>(result)));
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions,
                             [&](const VkExtensionProperties& one) { return one.extensionName == name; });
}

}  // namespace gatefuse::vulkan
