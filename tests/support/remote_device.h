// A GPU's manners on the CPU's kernels: weights must be copied to it, and queued work runs only when somebody
// waits for it.
#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>

#include "backends/devices.h"

namespace gatefuse {

class RemoteDevice final : public Device {
 public:
  RemoteDevice() { info_.host_memory = false; }
  const DeviceInfo& info() const override { return info_; }

  // All ones are NaN in each float type, and -1.
  Handle allocate(size_t bytes) override {
    allocated += bytes;
    Handle memory = Device::allocate(bytes);
    if (bytes != 0) std::memset(memory.get(), 0xFF, bytes);
    return memory;
  }
  void upload(void* device_memory, const void* host_memory, size_t bytes, void* stream) override {
    synchronize(stream);
    Device::upload(device_memory, host_memory, bytes, stream);
  }
  void download(void* host_memory, const void* device_memory, size_t bytes, void* stream) override {
    synchronize(stream);
    Device::download(host_memory, device_memory, bytes, stream);
  }
  void queue_copies(Direction direction, std::span<const Copy> copies, void* /*stream*/) override {
    if (direction == Direction::download && downloads_left-- == 0) fail(Status::device_error, "lost");
    for (const Copy copy : copies)
      queue_.emplace_back([copy] { std::memcpy(copy.to, copy.from, copy.bytes); });
  }
  Event mark(void* /*stream*/) override {
    return [this, end = done_ + queue_.size()] { run_until(end); };
  }
  void synchronize(void* /*stream*/) override { run_until(SIZE_MAX); }

  size_t allocated = 0;
  int downloads_left = INT32_MAX;
  int blocks = 0;
  std::atomic<bool> lost = false;

 protected:
  Plan plan_checked(const Operation& operation) const override { return cpu_->plan(operation); }
  void run_checked(const Operation& operation, const Execution& execution) override {
    if (lost) fail(Status::device_error, "lost");
    if (std::holds_alternative<MoeLayer>(operation)) ++blocks;
    queue_.emplace_back([this, operation, execution] { cpu_->run(operation, execution); });
  }

 private:
  // Several threads may upload at once, but only one queues.
  void run_until(size_t end) {
    const std::lock_guard lock(mutex_);
    for (; done_ < end && !queue_.empty(); ++done_, queue_.pop_front()) queue_.front()();
  }

  std::unique_ptr<Device> cpu_ = open_device("cpu", {1});
  DeviceInfo info_ = cpu_->info();
  std::deque<std::function<void()>> queue_;
  size_t done_ = 0;
  std::mutex mutex_;
};

}  // namespace gatefuse
