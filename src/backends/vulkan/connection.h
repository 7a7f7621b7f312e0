// A logical device and its queues, ours or an engine's.
#pragma once

#include "backends/vulkan/instance.h"

namespace gatefuse::vulkan {

struct Connection {
  // Makes an object with a vkCreate function, and ties it to its vkDestroy function.
  template <class Info, class Handle>
  Owned<Handle> create(VkResult (*make)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                       void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                       const std::type_identity_t<Info>& info, std::string_view action) const {
    Handle handle = VK_NULL_HANDLE;
    check(make(device, &info, nullptr, &handle), action);
    return own(handle, destroy);
  }

  template <class Handle>
  Owned<Handle> own(Handle handle, void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*)) const {
    return {handle, [destroy, parent = device](Handle object) { destroy(parent, object, nullptr); }};
  }

  Api api;
  Hardware hardware;
  VkDevice device = VK_NULL_HANDLE;
  VkQueue queue = VK_NULL_HANDLE;
  // These are null for an engine's device. The first may be the queue above.
  VkQueue copy_queue = VK_NULL_HANDLE;
  std::shared_ptr<const Instance> own_instance;
  Owned<VkDevice> own_device;
};

}  // namespace gatefuse::vulkan
