// Pipelines, each made on its first use. All have one layout: a uniform buffer and one push constant.
#pragma once

#include <map>
#include <mutex>

#include "backends/vulkan/connection.h"
#include "backends/vulkan/launch.h"

namespace gatefuse::vulkan {

class Pipelines {
 public:
  explicit Pipelines(const Connection& connection);

  VkDescriptorSetLayout set_layout() const { return set_layout_.get(); }
  VkPipelineLayout layout() const { return layout_.get(); }
  VkPipeline find(const Kernel& kernel);

 private:
  // With a lock of its own, so that threads can compile different kernels at once.
  struct Entry {
    std::mutex mutex;
    Owned<VkPipeline> pipeline;
  };

  Owned<VkPipeline> compile(const Kernel& kernel) const;

  const Connection& connection_;
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  std::mutex mutex_;
  std::map<Kernel, Entry> entries_;
};

}  // namespace gatefuse::vulkan
