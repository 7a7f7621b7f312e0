#include "backends/vulkan/instance.h"

#include <algorithm>

#include "base/shared_library.h"

namespace gatefuse::vulkan {
namespace {

Owned<VkInstance> create_instance(PFN_vkGetInstanceProcAddr loader) {
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(loader(nullptr, "vkCreateInstance"));
  const auto list_extensions = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      loader(nullptr, "vkEnumerateInstanceExtensionProperties"));
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "gatefuse",
                                      .apiVersion = VK_API_VERSION_1_2};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                            .pApplicationInfo = &application};
  // Without this the loader hides MoltenVK.
  const char* portability = "VK_KHR_portability_enumeration";
  if (has_extension(list_of<VkExtensionProperties>([&](auto... list) { list_extensions(nullptr, list...); }),
                    portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  VkInstance instance = VK_NULL_HANDLE;
  const VkResult result = create(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail(Status::unsupported, "no Vulkan driver is installed");
  check(result, "start");
  const auto destroy = reinterpret_cast<PFN_vkDestroyInstance>(loader(instance, "vkDestroyInstance"));
  return {instance, [destroy](VkInstance own) { destroy(own, nullptr); }};
}

int rank_of(const Hardware& hardware) {
  if (hardware.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return 0;
  return hardware.is_software() ? 2 : 1;
}

}  // namespace

PFN_vkGetInstanceProcAddr system_loader() {
  static void* const entry = find_vulkan_entry();
  if (entry == nullptr) fail(Status::unsupported, "no Vulkan loader (libvulkan) is installed");
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
}

Instance::Instance(PFN_vkGetInstanceProcAddr loader)
    : handle(create_instance(loader)), api(loader, handle.get()) {
  for (VkPhysicalDevice physical : list_of<VkPhysicalDevice>(
           [&](auto... list) { api.EnumeratePhysicalDevices(handle.get(), list...); })) {
    Hardware hardware(api, physical);
    if (hardware.obstacle.empty()) {
      devices.push_back(std::move(hardware));
    } else {
      obstacles += join_text(obstacles.empty() ? "" : "; ", hardware.description, " ", hardware.obstacle);
    }
  }
  if (devices.empty() && obstacles.empty()) fail(Status::unsupported, "the Vulkan drivers find no device");
  std::ranges::stable_sort(devices, {}, rank_of);
}

}  // namespace gatefuse::vulkan
