// The Vulkan functions in use, which are all looked up at run time, and their results as errors.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "backends/vulkan/cooperative_matrix.h"
#include "base/error.h"

namespace gatefuse::vulkan {

// clang-format off
#define GATEFUSE_VULKAN_FUNCTIONS(apply) \
  apply(AllocateCommandBuffers) apply(AllocateDescriptorSets) apply(AllocateMemory) apply(BeginCommandBuffer) \
  apply(BindBufferMemory) apply(CmdBindDescriptorSets) apply(CmdBindPipeline) apply(CmdCopyBuffer) \
  apply(CmdDispatch) apply(CmdPipelineBarrier) apply(CmdPushConstants) apply(CmdResetQueryPool) \
  apply(CmdWriteTimestamp) apply(CreateBuffer) apply(CreateCommandPool) apply(CreateComputePipelines) \
  apply(CreateDescriptorPool) apply(CreateDescriptorSetLayout) apply(CreateDevice) apply(CreateFence) \
  apply(CreatePipelineLayout) apply(CreateQueryPool) apply(CreateShaderModule) apply(DestroyBuffer) \
  apply(DestroyCommandPool) apply(DestroyDescriptorPool) apply(DestroyDescriptorSetLayout) \
  apply(DestroyDevice) apply(DestroyFence) apply(DestroyInstance) apply(DestroyPipeline) \
  apply(DestroyPipelineLayout) apply(DestroyQueryPool) apply(DestroyShaderModule) apply(EndCommandBuffer) \
  apply(EnumerateDeviceExtensionProperties) apply(EnumeratePhysicalDevices) apply(FreeMemory) \
  apply(GetBufferDeviceAddress) apply(GetBufferMemoryRequirements) apply(GetDeviceQueue) \
  apply(GetPhysicalDeviceFeatures2) apply(GetPhysicalDeviceMemoryProperties) \
  apply(GetPhysicalDeviceMemoryProperties2) \
  apply(GetPhysicalDeviceProperties) apply(GetPhysicalDeviceProperties2) \
  apply(GetPhysicalDeviceQueueFamilyProperties) apply(GetQueryPoolResults) apply(MapMemory) \
  apply(QueueSubmit) apply(ResetCommandPool) apply(ResetFences) apply(UpdateDescriptorSets) \
  apply(WaitForFences) apply(CreateSemaphore) apply(DestroySemaphore)
// clang-format on

struct Api {
  // Throws if the instance is older than Vulkan 1.2.
  Api(PFN_vkGetInstanceProcAddr loader, VkInstance instance);

#define GATEFUSE_VULKAN_MEMBER(name) PFN_vk##name name = nullptr;
  GATEFUSE_VULKAN_FUNCTIONS(GATEFUSE_VULKAN_MEMBER)
#undef GATEFUSE_VULKAN_MEMBER
  PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR GetMatrixProperties = nullptr;  // may be null
};

// Throws "vulkan: cannot ACTION: REASON" for an error.
void check(VkResult result, std::string_view action);

// A handle that destroys its object. All are pointers on a 64-bit system.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// Makes both calls of a function that lists things.
template <class Item, class Lister>
std::vector<Item> list_of(const Lister& lister, const Item& blank = {}) {
  uint32_t count = 0;
  lister(&count, nullptr);
  std::vector<Item> items(count, blank);
  if (count != 0) lister(&count, items.data());
  items.resize(count);
  return items;
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name);

// Puts a struct into the chain that starts at `head`.
template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(head.pNext);
  head.pNext = &link;
}

}  // namespace gatefuse::vulkan
