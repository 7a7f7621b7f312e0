#include "backends/vulkan/pipelines.h"

#include "backends/vulkan/shader_code.h"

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
  const Capabilities& capabilities = connection_.hardware.capabilities;
  std::span<const uint32_t> plain = shader_code(join_text(kernel.shader, "_subgroups"));
  if (plain.empty() || !capabilities.has_subgroup_arithmetic) plain = shader_code(kernel.shader);
  std::vector<uint32_t> code = with_one_case(plain, format_constant, kernel.constants[format_constant]);
  if (capabilities.keeps_subnormals) code = keeping_subnormals(code);
  const Owned<VkShaderModule> shader =
      connection_.create(api.CreateShaderModule, api.DestroyShaderModule,
                         {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                          .codeSize = code.size() * sizeof(uint32_t),
                          .pCode = code.data()},
                         action);

  auto values = kernel.constants;
  values[17] = capabilities.software;  // both are in common.glsl
  values[18] = capabilities.keeps_subnormals;
  std::vector<VkSpecializationMapEntry> places;
  places.reserve(values.size());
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
  if (kernel.subgroup != 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    chain(info.stage, subgroup);
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
  check(api.CreateComputePipelines(connection_.device, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline), action);
  return connection_.own(pipeline, api.DestroyPipeline);
}

}  // namespace gatefuse::vulkan
