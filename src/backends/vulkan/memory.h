// The tensor and staging memory that was allocated through gatefuse, and copies between it and the host.
#pragma once

#include <optional>

#include "backends/vulkan/queue.h"
#include "device/device.h"

namespace gatefuse::vulkan {

// Callers know memory by its device address, so views are the same as on any other back end.
class Memory {
 public:
  Memory(const Connection& connection, Queue& queue, Queue& copy_queue)
      : connection_(connection), queue_(queue), copy_queue_(copy_queue) {}
  ~Memory() { drain(); }

  VkDeviceAddress allocate(size_t bytes);
  void release(VkDeviceAddress address) noexcept;
  size_t free_bytes() const;
  // Null unless one allocation holds the whole range.
  const Allocation* find(VkDeviceAddress address, size_t bytes) const;

  // Both go through one small staging buffer, and are complete on return.
  void upload(VkDeviceAddress to, const std::byte* from, size_t bytes);
  void download(std::byte* to, VkDeviceAddress from, size_t bytes);

  // Host memory that the device reaches.
  std::byte* allocate_staging(size_t bytes);
  void release_staging(const void* memory) noexcept;
  // One submission, or none if an address is wrong.
  void queue_copies(Direction direction, std::span<const Copy> copies, Queue& queue);

 private:
  struct Entry {
    Allocation allocation;
    size_t bytes;  // that were asked for
  };

  // An allocation, and an offset in it.
  using Spot = std::pair<const Allocation*, size_t>;

  Spot on_device(VkDeviceAddress address, size_t bytes) const;
  Spot in_staging(const void* memory, size_t bytes) const;
  template <class Copier>
  void copy_in_pieces(VkDeviceAddress address, size_t bytes, const Copier& copier);
  static Ticket submit(std::span<const BufferCopy> copies, Queue& queue);
  void drain() noexcept;

  const Connection& connection_;
  Queue& queue_;
  Queue& copy_queue_;
  mutable std::mutex mutex_;
  std::map<VkDeviceAddress, Entry> allocations_;
  std::map<VkDeviceAddress, Entry> spares_;  // small ones that were released
  size_t spare_bytes_ = 0;
  std::map<uintptr_t, Entry> callers_staging_;  // by their addresses on the host
  std::mutex staging_mutex_;
  std::optional<Allocation> staging_;
};

}  // namespace gatefuse::vulkan
