#pragma once

#include "backends/vulkan/memory.h"
#include "device/backend.h"

namespace gatefuse::vulkan {

// All that belongs to one logical device. Devices with different kernel sets share it, and so their memory.
struct Context {
  explicit Context(Connection opened);

  Connection connection;
  Pipelines pipelines{connection};
  Queue queue{connection, pipelines};
  Memory memory{connection, queue};
  VkDeviceAddress codebooks = 0;
};

std::unique_ptr<Device> make_device(std::shared_ptr<Context> context, std::string name,
                                    const DeviceOptions& options);

}  // namespace gatefuse::vulkan
