// Command buffers with the arguments that they read. They may be submitted any number of times.
#pragma once

#include <span>

#include "backends/vulkan/allocation.h"
#include "backends/vulkan/pipelines.h"

namespace gatefuse::vulkan {

struct BufferCopy {
  Allocation::Place from;
  Allocation::Place to;
  size_t bytes;
};

// Each buffer waits for all earlier work on the queue, and all later work waits for it.
class Commands {
 public:
  Commands(const Connection& connection, Pipelines& pipelines, uint32_t family);

  // Both replace what was recorded before. With `clock`, launch i lies between its timestamps i and i + 1.
  void record(std::span<const Launch> launches, VkQueryPool clock = VK_NULL_HANDLE);
  void record_copies(std::span<const BufferCopy> copies);  // which may run in any order

  // One submission each, and short enough for a driver's watchdog.
  std::span<const VkCommandBuffer> buffers() const { return {buffers_.data(), used_buffers_}; }

 private:
  struct ArgumentPage {
    Allocation memory;
    Owned<VkDescriptorPool> pool;
    VkDescriptorSet set = VK_NULL_HANDLE;
  };

  VkCommandBuffer current() const { return buffers_[used_buffers_ - 1]; }
  void restart();
  void begin_buffer();
  void end_buffer();
  void barrier(VkPipelineStageFlags before, VkPipelineStageFlags after);
  void bind(const Launch& launch);
  void add_page();

  const Connection& connection_;
  const Api& api_;
  Pipelines& pipelines_;
  Owned<VkCommandPool> pool_;
  std::vector<VkCommandBuffer> buffers_;
  size_t used_buffers_ = 0;
  std::vector<ArgumentPage> pages_;
  size_t used_arguments_ = 0;
};

}  // namespace gatefuse::vulkan
