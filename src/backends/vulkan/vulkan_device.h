#pragma once

#include <mutex>

#include "backends/vulkan/memory.h"
#include "device/backend.h"

namespace gatefuse::vulkan {

// All that belongs to one logical device. Devices with different kernel sets share it, and so their memory.
struct Context {
  explicit Context(Connection opened) : connection(std::move(opened)) {}

  // The addresses of what Launcher has of these names, which the first call uploads.
  VkDeviceAddress codebooks();
  VkDeviceAddress counters();

  Connection connection;
  Pipelines pipelines{connection};
  std::mutex submitting;
  Queue queue{connection, pipelines, connection.queue, connection.hardware.queue_family, submitting};
  Queue copy_queue{connection, pipelines, connection.copy_queue, connection.hardware.copy_family, submitting};
  Memory memory{connection, queue, copy_queue};

 private:
  VkDeviceAddress uploaded(VkDeviceAddress& kept, std::span<const uint32_t> words);

  std::mutex upload_mutex_;
  VkDeviceAddress codebooks_ = 0;
  VkDeviceAddress counters_ = 0;
};

std::unique_ptr<Device> make_device(std::shared_ptr<Context> context, std::string name,
                                    const DeviceOptions& options);

}  // namespace gatefuse::vulkan
