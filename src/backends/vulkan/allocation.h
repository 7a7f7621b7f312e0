// One piece of Vulkan memory.
#pragma once

#include "backends/vulkan/connection.h"

namespace gatefuse::vulkan {

enum class Purpose {
  tensors,    // on the device, and reached by address
  staging,    // on the host
  arguments,  // written by the host, and on the device if it can be
};

// Memory that is larger than a buffer may be is bound to several, whose addresses follow each other.
class Allocation {
 public:
  Allocation(const Connection& connection, Purpose purpose, size_t bytes);

  size_t bytes() const { return bytes_; }
  VkDeviceAddress address() const { return address_; }  // of tensors
  std::byte* mapped() const { return mapped_; }         // of the others

  struct Place {
    VkBuffer buffer;
    size_t offset;
    size_t bytes_left;  // in that buffer
  };
  Place place(size_t offset) const;

 private:
  void allocate(const Connection& connection, Purpose purpose);

  size_t bytes_;
  size_t buffer_bytes_;
  Owned<VkDeviceMemory> memory_;
  std::vector<Owned<VkBuffer>> buffers_;
  VkDeviceAddress address_ = 0;
  std::byte* mapped_ = nullptr;
};

}  // namespace gatefuse::vulkan
