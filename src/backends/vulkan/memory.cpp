#include "backends/vulkan/memory.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/file_pages.h"
#include "base/host.h"
#include "base/portable.h"

namespace gatefuse::vulkan {
namespace {

// The staging buffer holds two pieces, so that the host works on one while the device copies the other.
constexpr size_t piece_bytes = size_t{4} << 20;

// A driver can take a millisecond to allocate or to free, so small allocations come in powers of two, and
// some are kept for reuse.
constexpr size_t smallest_bytes = size_t{64} << 10;
constexpr size_t largest_small_bytes = size_t{1} << 20;
constexpr size_t most_spare_bytes = size_t{32} << 20;

}  // namespace

VkDeviceAddress Memory::allocate(size_t bytes) {
  const bool is_small = bytes <= largest_small_bytes;
  const size_t capacity = is_small ? std::max(std::bit_ceil(bytes), smallest_bytes) : bytes;
  std::unique_lock lock(mutex_);
  const auto spare =
      std::ranges::find(spares_, capacity, [](const auto& entry) { return entry.second.allocation.bytes(); });
  if (spare != spares_.end()) {
    spare_bytes_ -= capacity;
    spare->second.bytes = bytes;
    return allocations_.insert(spares_.extract(spare)).position->first;
  }
  lock.unlock();
  Allocation allocation(connection_, Purpose::tensors, capacity);
  const VkDeviceAddress address = allocation.address();
  lock.lock();
  allocations_.emplace(address, Entry{std::move(allocation), bytes});
  return address;
}

void Memory::release(VkDeviceAddress address) noexcept {
  {
    // The queue runs in order, so whoever reuses it comes after all that still read it.
    const std::lock_guard lock(mutex_);
    const auto entry = allocations_.find(address);
    const size_t capacity = entry->second.allocation.bytes();
    if (capacity <= largest_small_bytes && spare_bytes_ + capacity <= most_spare_bytes) {
      spare_bytes_ += capacity;
      spares_.insert(allocations_.extract(entry));
      return;
    }
  }
  drain();
  const std::lock_guard lock(mutex_);
  allocations_.erase(address);
}

void Memory::drain() noexcept {
  copy_queue_.drain();
  queue_.drain();
}

size_t Memory::free_bytes() const {
  const Hardware& hardware = connection_.hardware;
  size_t budget = hardware.memory_bytes();
  size_t used = 0;
  if (hardware.has_budget) {
    VkPhysicalDeviceMemoryProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    VkPhysicalDeviceMemoryBudgetPropertiesEXT heaps{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    chain(head, heaps);
    connection_.api.GetPhysicalDeviceMemoryProperties2(hardware.handle, &head);
    // Some drivers give a budget that is larger than the heap.
    budget = std::min<size_t>(budget, heaps.heapBudget[hardware.tensor_heap]);
    used = heaps.heapUsage[hardware.tensor_heap];
  } else {
    const std::lock_guard lock(mutex_);
    used = spare_bytes_;
    for (const auto& [address, entry] : allocations_) used += entry.allocation.bytes();
  }
  const size_t free = budget - std::min(used, budget);
  return hardware.quirks.shares_host_memory ? std::min(free, host_available_bytes()) : free;
}

const Allocation* Memory::find(VkDeviceAddress address, size_t bytes) const {
  const std::lock_guard lock(mutex_);
  auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  const Entry& entry = (--after)->second;
  const size_t offset = address - entry.allocation.address();
  const size_t size = round_up(entry.bytes, size_t{16});
  return offset <= size && bytes <= size - offset ? &entry.allocation : nullptr;
}

Memory::Spot Memory::on_device(VkDeviceAddress address, size_t bytes) const {
  const Allocation* allocation = find(address, bytes);
  if (allocation == nullptr) {
    fail(Status::invalid_argument, "vulkan: copy: expected ", bytes,
         " bytes within memory that this device allocated, got another address");
  }
  return {allocation, address - allocation->address()};
}

Memory::Spot Memory::in_staging(const void* memory, size_t bytes) const {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  const std::lock_guard lock(mutex_);
  if (auto after = callers_staging_.upper_bound(address); after != callers_staging_.begin()) {
    const auto& [start, entry] = *--after;
    const size_t offset = address - start;
    if (offset <= entry.bytes && bytes <= entry.bytes - offset) return {&entry.allocation, offset};
  }
  fail(Status::invalid_argument, "vulkan: copy: expected ", bytes,
       " bytes within this device's staging memory, got another address");
}

// The copier gets a piece's place on the device and in the staging buffer, its offset and its size. It starts
// the piece, and returns what finishes it.
template <class Copier>
void Memory::copy_in_pieces(VkDeviceAddress address, size_t bytes, const Copier& copier) {
  if (bytes == 0) return;
  const auto [allocation, start] = on_device(address, bytes);
  const std::lock_guard lock(staging_mutex_);
  if (!staging_) staging_.emplace(connection_, Purpose::staging, 2 * piece_bytes);
  std::function<void()> finish_previous = [] {};
  try {
    for (size_t done = 0, half = 0; done < bytes; half ^= 1) {
      const Allocation::Place place = allocation->place(start + done);
      const size_t size = std::min({piece_bytes, place.bytes_left, bytes - done});
      std::exchange(finish_previous, copier(place, staging_->place(half * piece_bytes), done, size))();
      done += size;
    }
    finish_previous();
  } catch (...) {
    queue_.drain();  // the next copy must find the staging buffer idle
    throw;
  }
}

void Memory::upload(VkDeviceAddress to, const std::byte* from, size_t bytes) {
  copy_in_pieces(to, bytes, [&](const auto& place, const auto& staged, size_t offset, size_t size) {
    std::memcpy(staging_->mapped() + staged.offset, from + offset, size);
    // Or the weights would be in the host's memory twice.
    if (connection_.hardware.uses_host_memory()) evict_file_pages({from + offset, size});
    return
        [this, ticket = submit(std::array{BufferCopy{staged, place, size}}, queue_)] { queue_.wait(ticket); };
  });
}

void Memory::download(std::byte* to, VkDeviceAddress from, size_t bytes) {
  copy_in_pieces(from, bytes, [&](const auto& place, const auto& staged, size_t offset, size_t size) {
    return [=, this, ticket = submit(std::array{BufferCopy{place, staged, size}}, queue_)] {
      queue_.wait(ticket);
      std::memcpy(to + offset, staging_->mapped() + staged.offset, size);
    };
  });
}

std::byte* Memory::allocate_staging(size_t bytes) {
  Allocation allocation(connection_, Purpose::staging, bytes);
  std::byte* memory = allocation.mapped();
  const std::lock_guard lock(mutex_);
  callers_staging_.emplace(reinterpret_cast<uintptr_t>(memory), Entry{std::move(allocation), bytes});
  return memory;
}

void Memory::release_staging(const void* memory) noexcept {
  drain();
  const std::lock_guard lock(mutex_);
  callers_staging_.erase(reinterpret_cast<uintptr_t>(memory));
}

void Memory::queue_copies(Direction direction, std::span<const Copy> copies, Queue& queue) {
  std::vector<BufferCopy> pieces;
  for (const Copy& copy : copies) {
    if (copy.bytes == 0) continue;
    const auto locate = [&](const void* memory, bool on_host) {
      return on_host ? in_staging(memory, copy.bytes)
                     : on_device(reinterpret_cast<uintptr_t>(memory), copy.bytes);
    };
    const auto [source, source_offset] = locate(copy.from, direction == Direction::upload);
    const auto [target, target_offset] = locate(copy.to, direction == Direction::download);
    for (size_t done = 0; done < copy.bytes; done += pieces.back().bytes) {
      const Allocation::Place from = source->place(source_offset + done);
      const Allocation::Place to = target->place(target_offset + done);
      pieces.push_back({from, to, std::min({from.bytes_left, to.bytes_left, copy.bytes - done})});
    }
  }
  if (!pieces.empty()) submit(pieces, queue);
}

Ticket Memory::submit(std::span<const BufferCopy> copies, Queue& queue) {
  const std::shared_ptr<Commands> commands = queue.spare_commands();
  commands->record_copies(copies);
  return queue.submit(commands);
}

}  // namespace gatefuse::vulkan
