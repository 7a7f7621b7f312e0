#include "backends/vulkan/commands.h"

#include <algorithm>
#include <cstring>

namespace gatefuse::vulkan {
namespace {

constexpr size_t page_arguments = 64;
// Half a second on a GPU of 0.2 TFLOP/s. Watchdogs allow two seconds or more.
constexpr double submission_work = 1e11;

constexpr VkPipelineStageFlags shaders = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags everything = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;

}  // namespace

Commands::Commands(const Connection& connection, Pipelines& pipelines, uint32_t family)
    : connection_(connection),
      api_(connection.api),
      pipelines_(pipelines),
      pool_(
          connection.create(api_.CreateCommandPool, api_.DestroyCommandPool,
                            {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family},
                            "make a command pool")) {}

void Commands::record(std::span<const Launch> launches, VkQueryPool clock) {
  restart();
  uint32_t timestamps = 0;
  const auto note_time = [&] {
    if (clock != VK_NULL_HANDLE)
      api_.CmdWriteTimestamp(current(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clock, timestamps++);
  };
  if (clock != VK_NULL_HANDLE) api_.CmdResetQueryPool(current(), clock, 0, launches.size() + 1);
  note_time();
  const uint32_t most_groups = connection_.hardware.properties.limits.maxComputeWorkGroupCount[0];
  double work = 0;
  for (const Launch& launch : launches) {
    if (launch.waits && &launch != launches.data()) barrier(shaders, shaders);
    bind(launch);
    const auto piece =
        static_cast<uint32_t>(std::clamp<double>(submission_work / (launch.group_work + 1), 1, most_groups));
    for (uint32_t first = 0; first < launch.groups;) {
      const uint32_t groups = std::min(piece, launch.groups - first);
      if (work > 0 && work + groups * launch.group_work > submission_work) {
        end_buffer();
        begin_buffer();
        bind(launch);
        work = 0;
      }
      api_.CmdPushConstants(current(), pipelines_.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(first),
                            &first);
      api_.CmdDispatch(current(), groups, 1, 1);
      work += groups * launch.group_work;
      first += groups;
    }
    note_time();
  }
  end_buffer();
}

void Commands::record_copies(std::span<const BufferCopy> copies) {
  restart();
  for (const auto& [from, to, bytes] : copies) {
    const VkBufferCopy region{from.offset, to.offset, bytes};
    api_.CmdCopyBuffer(current(), from.buffer, to.buffer, 1, &region);
  }
  end_buffer();
}

void Commands::restart() {
  check(api_.ResetCommandPool(connection_.device, pool_.get(), 0), "reuse a command pool");
  used_buffers_ = used_arguments_ = 0;
  begin_buffer();
}

void Commands::begin_buffer() {
  if (used_buffers_ == buffers_.size()) {
    const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                           pool_.get(), VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VkCommandBuffer buffer = VK_NULL_HANDLE;
    check(api_.AllocateCommandBuffers(connection_.device, &info, &buffer), "make a command buffer");
    buffers_.push_back(buffer);
  }
  ++used_buffers_;
  const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr,
                                      VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT};
  check(api_.BeginCommandBuffer(current(), &info), "record commands");
  barrier(everything, everything);
}

void Commands::end_buffer() {
  barrier(everything, everything | VK_PIPELINE_STAGE_HOST_BIT);
  check(api_.EndCommandBuffer(current()), "record commands");
}

void Commands::barrier(VkPipelineStageFlags before, VkPipelineStageFlags after) {
  VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_MEMORY_WRITE_BIT,
                         VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
  // Naming fewer accesses lets the driver keep its other caches.
  if (after == shaders) {
    memory.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT;
    memory.dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
  }
  api_.CmdPipelineBarrier(current(), before, after, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

void Commands::bind(const Launch& launch) {
  if (used_arguments_ == pages_.size() * page_arguments) add_page();
  const ArgumentPage& page = pages_[used_arguments_ / page_arguments];
  const auto offset = static_cast<uint32_t>(used_arguments_++ % page_arguments * most_argument_bytes);
  std::memcpy(page.memory.mapped() + offset, launch.arguments.data(), launch.arguments.size());
  api_.CmdBindPipeline(current(), VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.find(launch.kernel));
  api_.CmdBindDescriptorSets(current(), VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.layout(), 0, 1, &page.set,
                             1, &offset);
}

void Commands::add_page() {
  const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1};
  ArgumentPage page{
      Allocation(connection_, Purpose::arguments, page_arguments * most_argument_bytes),
      connection_.create(api_.CreateDescriptorPool, api_.DestroyDescriptorPool,
                         {VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, nullptr, 0, 1, 1, &size},
                         "make a descriptor pool")};
  VkDescriptorSetLayout layout = pipelines_.set_layout();
  const VkDescriptorSetAllocateInfo info{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, nullptr,
                                         page.pool.get(), 1, &layout};
  check(api_.AllocateDescriptorSets(connection_.device, &info, &page.set), "make a descriptor set");
  const VkDescriptorBufferInfo buffer{page.memory.place(0).buffer, 0, most_argument_bytes};
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = page.set,
                                   .descriptorCount = 1,
                                   .descriptorType = size.type,
                                   .pBufferInfo = &buffer};
  api_.UpdateDescriptorSets(connection_.device, 1, &write, 0, nullptr);
  pages_.push_back(std::move(page));
}

}  // namespace gatefuse::vulkan
