#include "backends/vulkan/allocation.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/portable.h"

namespace gatefuse::vulkan {
namespace {

constexpr VkMemoryPropertyFlags on_device = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags mappable =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

VkBufferUsageFlags usage_of(Purpose purpose) {
  constexpr VkBufferUsageFlags copies = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  if (purpose == Purpose::arguments) return VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT;
  if (purpose == Purpose::staging) return copies;
  return copies | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
}

// Best first. Tensors never spill to the host, where they would be slow without anyone being told.
std::vector<VkMemoryPropertyFlags> wishes_of(Purpose purpose) {
  if (purpose == Purpose::tensors) return {on_device};
  if (purpose == Purpose::staging) return {mappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, mappable};
  return {mappable | on_device, mappable};
}

}  // namespace

Allocation::Allocation(const Connection& connection, Purpose purpose, size_t bytes)
    : bytes_(bytes),
      buffer_bytes_(purpose == Purpose::tensors ? connection.hardware.largest_buffer : SIZE_MAX) {
  const Api& api = connection.api;
  const std::string action = join_text("allocate ", bytes, " bytes");
  size_t capacity = 0;
  for (uint32_t i = 0; i < connection.hardware.memory.memoryHeapCount; ++i)
    capacity += connection.hardware.memory.memoryHeaps[i].size;
  // Software has the host's memory, whatever it reports.
  if (bytes > (connection.hardware.is_software() ? size_t{1} << 40 : capacity))
    check(VK_ERROR_OUT_OF_DEVICE_MEMORY, action);
  if (bytes > connection.hardware.largest_allocation) {
    fail(Status::out_of_memory, "vulkan: cannot ", action, ": the driver allows ",
         connection.hardware.largest_allocation, " in one piece");
  }

  bytes_ = round_up(bytes, size_t{16});  // shaders read aligned pieces
  buffer_bytes_ = bytes_ <= buffer_bytes_ ? bytes_ : std::bit_floor(buffer_bytes_);
  // So that no queue needs to hand a buffer to the other.
  const std::array families{connection.hardware.queue_family, connection.hardware.copy_family};
  const bool is_shared = families[0] != families[1] && purpose != Purpose::arguments;
  for (size_t offset = 0; offset < bytes_; offset += buffer_bytes_) {
    buffers_.push_back(
        connection.create(api.CreateBuffer, api.DestroyBuffer,
                          {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                           .size = std::min(buffer_bytes_, bytes_ - offset),
                           .usage = usage_of(purpose),
                           .sharingMode = is_shared ? VK_SHARING_MODE_CONCURRENT : VK_SHARING_MODE_EXCLUSIVE,
                           .queueFamilyIndexCount = families.size(),
                           .pQueueFamilyIndices = families.data()},
                          action));
  }
  allocate(connection, purpose);
  for (size_t i = 0; i < buffers_.size(); ++i) {
    check(api.BindBufferMemory(connection.device, buffers_[i].get(), memory_.get(), i * buffer_bytes_),
          action);
    if (purpose != Purpose::tensors) continue;
    const VkBufferDeviceAddressInfo info{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                         buffers_[i].get()};
    const VkDeviceAddress address = api.GetBufferDeviceAddress(connection.device, &info);
    if (i == 0) address_ = address;
    if (address != address_ + i * buffer_bytes_)
      fail(Status::out_of_memory, "vulkan: cannot ", action, ": the driver's limit is ",
           connection.hardware.largest_buffer);
  }
  if (purpose == Purpose::tensors) return;
  void* mapped = nullptr;
  check(api.MapMemory(connection.device, memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped), action);
  mapped_ = static_cast<std::byte*>(mapped);
}

void Allocation::allocate(const Connection& connection, Purpose purpose) {
  VkMemoryRequirements needs{};
  for (const Owned<VkBuffer>& buffer : buffers_)
    connection.api.GetBufferMemoryRequirements(connection.device, buffer.get(), &needs);
  const VkMemoryAllocateFlagsInfo addressed{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                            VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                            purpose == Purpose::tensors ? &addressed : nullptr,
                            (buffers_.size() - 1) * buffer_bytes_ + needs.size};
  const VkPhysicalDeviceMemoryProperties& offers = connection.hardware.memory;
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (const VkMemoryPropertyFlags wish : wishes_of(purpose)) {
    // Vulkan lists the plainest and fastest of the suitable types first.
    for (uint32_t type = 0; type < offers.memoryTypeCount; ++type) {
      if (((needs.memoryTypeBits >> type) & 1U) == 0 ||
          (offers.memoryTypes[type].propertyFlags & wish) != wish)
        continue;
      info.memoryTypeIndex = type;
      VkDeviceMemory memory = VK_NULL_HANDLE;
      result = connection.api.AllocateMemory(connection.device, &info, nullptr, &memory);
      if (result != VK_SUCCESS) break;
      memory_ = connection.own(memory, connection.api.FreeMemory);
      return;
    }
  }
  check(result, join_text("allocate ", bytes_, " bytes"));
}

Allocation::Place Allocation::place(size_t offset) const {
  const size_t within = offset % buffer_bytes_;
  return {buffers_[offset / buffer_bytes_].get(), within, std::min(buffer_bytes_ - within, bytes_ - offset)};
}

}  // namespace gatefuse::vulkan
