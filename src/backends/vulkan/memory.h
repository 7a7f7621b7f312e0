// The tensor memory that was allocated through gatefuse, and copies between it and the host.
#pragma once

#include <optional>

#include "backends/vulkan/queue.h"

namespace gatefuse::vulkan {

// Callers know memory by its device address, so views are the same as on any other back end.
class Memory {
 public:
  Memory(const Connection& connection, Queue& queue) : connection_(connection), queue_(queue) {}
  ~Memory() { queue_.drain(); }

  VkDeviceAddress allocate(size_t bytes);
  void release(VkDeviceAddress address) noexcept;
  size_t free_bytes() const;
  // Null unless one allocation holds the whole range.
  const Allocation* find(VkDeviceAddress address, size_t bytes) const;

  // Both go through one small staging buffer, and are complete on return.
  void upload(VkDeviceAddress to, const std::byte* from, size_t bytes);
  void download(std::byte* to, VkDeviceAddress from, size_t bytes);

 private:
  struct Entry {
    Allocation allocation;
    size_t bytes;  // that were asked for
  };

  template <class Copier>
  void copy_in_pieces(VkDeviceAddress address, size_t bytes, const Copier& copier);
  Ticket submit_copy(const Allocation::Place& from, const Allocation::Place& to, size_t bytes);

  const Connection& connection_;
  Queue& queue_;
  mutable std::mutex mutex_;
  std::map<VkDeviceAddress, Entry> allocations_;
  std::map<VkDeviceAddress, Entry> spares_;  // small ones that were released
  size_t spare_bytes_ = 0;
  std::mutex staging_mutex_;
  std::optional<Allocation> staging_;
};

}  // namespace gatefuse::vulkan
