#include "backends/vulkan/pipelines.h"

#include "backends/vulkan/shader_code.h"

#include <fstream>  // tune
#include "/tmp/vk/tune.h"  // tune
namespace gatefuse::vulkan {

Pipelines::Pipelines(const Connection& connection) : connection_(connection) {
  const Api& api = connection.api;
  const VkDescriptorSetLayoutBinding binding{0, VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1,
                                             VK_SHADER_STAGE_COMPUTE_BIT};
  set_layout_ = connection.create(api.CreateDescriptorSetLayout, api.DestroyDescriptorSetLayout,
                                  {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                   .bindingCount = 1,
                                   .pBindings = &binding},
                                  "make a layout");
  VkDescriptorSetLayout set = set_layout_.get();
  const VkPushConstantRange first_group{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(uint32_t)};
  layout_ = connection.create(
      api.CreatePipelineLayout, api.DestroyPipelineLayout,
      {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, nullptr, 0, 1, &set, 1, &first_group}, "make a layout");
}

VkPipeline Pipelines::find(const Kernel& kernel) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[kernel];
  lock.unlock();
  const std::lock_guard entry_lock(entry.mutex);
  if (!entry.pipeline) entry.pipeline = compile(kernel);
  return entry.pipeline.get();
}

Owned<VkPipeline> Pipelines::compile(const Kernel& kernel) const {
  const Api& api = connection_.api;
  const std::string action = join_text("compile the shader ", kernel.shader);
  std::span<const uint32_t> code = shader_code(kernel.shader);
  std::vector<uint32_t> other(1 << 18); const uint32_t variant = kernel.subgroup >> 8;  // tune
  if (variant != 0) { std::ifstream in(join_text("spv/", kernel.shader, ".", variant)); in.read((char*)other.data(), 1 << 20); if (!in.gcount()) check(VK_ERROR_UNKNOWN, "find the variant"); code = {other.data(), size_t(in.gcount() / 4)}; }  // tune
  const Owned<VkShaderModule> shader =
      connection_.create(api.CreateShaderModule, api.DestroyShaderModule,
                         {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                          .codeSize = code.size_bytes(),
                          .pCode = code.data()},
                         action);

  auto values = kernel.constants;
  values.back() = connection_.hardware.is_software();
  std::vector<VkSpecializationMapEntry> places;
  for (uint32_t id = 0; id < values.size(); ++id) places.push_back({id, id * 4, 4});
  const VkSpecializationInfo constants{static_cast<uint32_t>(places.size()), places.data(), sizeof(values),
                                       values.data()};
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .module = shader.get(),
                                             .pName = "main",
                                             .pSpecializationInfo = &constants},
                                   .layout = layout_.get()};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr, kernel.subgroup};
  subgroup.requiredSubgroupSize &= 255;  // tune
  if (subgroup.requiredSubgroupSize != 0)  // tune
  if (kernel.subgroup != 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    chain(info.stage, subgroup);
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
#define GET(name) ((PFN_vk##name)system_loader()(connection_.own_instance->handle.get(), "vk" #name))  // tune
  if (tune("STATS", 0)) {  // tune
    info.flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR; VkPipelineCache cache; VkPipelineCacheCreateInfo ci{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};  // tune
    GET(CreatePipelineCache)(connection_.device, &ci, nullptr, &cache);  // tune
    check(api.CreateComputePipelines(connection_.device, cache, 1, &info, nullptr, &pipeline), action);  // tune
    std::string text = join_text(kernel.shader, ".", variant); for (int i = 1; i < 16; ++i) text += "_" + std::to_string(values[i]);  // tune
    std::vector<char> data(8 << 20); size_t size = data.size(); GET(GetPipelineCacheData)(connection_.device, cache, &size, data.data());  // tune
    std::ofstream("dump/" + text).write(data.data(), size);  // tune
    VkPipelineExecutableInfoKHR which{VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr, pipeline, 0};  // tune
    for (auto& s : list_of<VkPipelineExecutableStatisticKHR>([&](auto... list) { GET(GetPipelineExecutableStatisticsKHR)(connection_.device, &which, list...); }, {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR})) text += " | " + std::string(s.name).substr(0, 7) + " " + std::to_string(uint32_t(s.value.u64));  // tune
    fprintf(stderr, "stats %s\n", text.c_str()); GET(DestroyPipelineCache)(connection_.device, cache, nullptr);  // tune
  } else  // tune
  check(api.CreateComputePipelines(connection_.device, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline), action);
  return connection_.own(pipeline, api.DestroyPipeline);
}

}  // namespace gatefuse::vulkan
