#include "mock_driver.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "flushing.h"

namespace gatefuse::vulkan {
namespace {

constexpr std::string_view validation_layer = "VK_LAYER_KHRONOS_validation";
constexpr std::string_view subset_extension = "VK_KHR_portability_subset";
constexpr std::string_view budget_extension = "VK_EXT_memory_budget";

MockDriver* mock = nullptr;
VkInstance current_instance = VK_NULL_HANDLE;
VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;

#define REAL(name) reinterpret_cast<PFN_vk##name>(system_loader()(current_instance, "vk" #name))
#define GLOBAL(name) reinterpret_cast<PFN_vk##name>(system_loader()(nullptr, "vk" #name))

template <class Link>
Link* find_link(void* chain, VkStructureType type) {
  auto* link = static_cast<VkBaseOutStructure*>(chain);
  while (link != nullptr && link->sType != type) link = link->pNext;
  return reinterpret_cast<Link*>(link);
}

VkBool32 note_complaint(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                        VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                        const VkDebugUtilsMessengerCallbackDataEXT* data, void* /*user*/) {
  // The layers know that the real driver may not make this promise.
  const std::string_view text = data->pMessage;
  for (const char* subject : {"shaderDenormPreserveFloat16", "Capability (DenormPreserve) was declared"}) {
    if (mock->promises_subnormals && text.find(subject) != std::string_view::npos) return VK_FALSE;
  }
  const std::lock_guard lock(mock->mutex);
  mock->complaints.emplace_back(data->pMessage);
  return VK_TRUE;  // the call goes no further
}

bool has_validation_layer() {
  return std::ranges::any_of(
      list_of<VkLayerProperties>(GLOBAL(EnumerateInstanceLayerProperties)),
      [](const VkLayerProperties& layer) { return layer.layerName == validation_layer; });
}

VkResult create_instance(const VkInstanceCreateInfo* given, const VkAllocationCallbacks* callbacks,
                         VkInstance* instance) {
  if (!mock->has_driver) return VK_ERROR_INCOMPATIBLE_DRIVER;
  mock->enumerates_portability = (given->flags & VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR) != 0;
  mock->validates = has_validation_layer();
  VkInstanceCreateInfo info = *given;
  std::vector<const char*> extensions(info.ppEnabledExtensionNames,
                                      info.ppEnabledExtensionNames + info.enabledExtensionCount);
  const char* layer = validation_layer.data();
  const auto synchronization = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  VkValidationFeaturesEXT features{VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, nullptr, 1, &synchronization};
  if (mock->validates) {
    extensions.insert(extensions.end(), {"VK_EXT_debug_utils", "VK_EXT_validation_features"});
    chain(info, features);
    info.enabledLayerCount = 1;
    info.ppEnabledLayerNames = &layer;
    info.enabledExtensionCount = extensions.size();
    info.ppEnabledExtensionNames = extensions.data();
  }
  const VkResult result = GLOBAL(CreateInstance)(&info, callbacks, instance);
  if (result != VK_SUCCESS) return result;
  ++mock->live_objects;
  current_instance = *instance;
  const VkDebugUtilsMessengerCreateInfoEXT listener{
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity =
          VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
      .pfnUserCallback = note_complaint};
  return mock->validates ? REAL(CreateDebugUtilsMessengerEXT)(*instance, &listener, nullptr, &messenger)
                         : result;
}

void destroy_instance(VkInstance instance, const VkAllocationCallbacks* callbacks) {
  if (mock->validates) REAL(DestroyDebugUtilsMessengerEXT)(instance, messenger, nullptr);
  REAL(DestroyInstance)(instance, callbacks);
  --mock->live_objects;
}

VkResult list_devices(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  const VkResult result = REAL(EnumeratePhysicalDevices)(instance, count, devices);
  if (!mock->has_devices) *count = 0;
  return result;
}

VkResult list_extensions(VkPhysicalDevice physical, const char* layer, uint32_t* count,
                         VkExtensionProperties* list) {
  auto all = list_of<VkExtensionProperties>([&](auto... real) {
    REAL(EnumerateDeviceExtensionProperties)(physical, layer, real...);
  });
  const auto offer = [&](std::string_view name, bool offered) {
    std::erase_if(all, [&](const VkExtensionProperties& one) { return one.extensionName == name; });
    if (offered) name.copy(all.emplace_back().extensionName, name.size());
  };
  offer(subset_extension, mock->is_portability_subset);
  offer(budget_extension, mock->budget.has_value());
  offer(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME, mock->identity && mock->identity->warps != 0);
  if (list != nullptr) std::ranges::copy(all, list);
  *count = all.size();
  return VK_SUCCESS;
}

void get_properties(VkPhysicalDevice physical, VkPhysicalDeviceProperties* properties) {
  REAL(GetPhysicalDeviceProperties)(physical, properties);
  if (mock->identity) {
    properties->vendorID = mock->identity->vendor;
    properties->deviceType = mock->identity->type;
  }
  if (mock->change_properties) mock->change_properties(*properties);
}

#define LINK(Name, NAME) \
  find_link<VkPhysicalDevice##Name>(properties, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##NAME)

void take_identity(VkPhysicalDeviceProperties2* properties, const Identity& identity) {
  if (auto* link = LINK(DriverProperties, DRIVER_PROPERTIES)) link->driverID = identity.driver;
  if (auto* link = LINK(ShaderIntegerDotProductProperties, SHADER_INTEGER_DOT_PRODUCT_PROPERTIES))
    link->integerDotProduct4x8BitPackedMixedSignednessAccelerated = identity.mixed_dot;
  if (auto* link = LINK(ShaderSMBuiltinsPropertiesNV, SHADER_SM_BUILTINS_PROPERTIES_NV))
    link->shaderWarpsPerSM = identity.warps;
  auto* subgroups = LINK(SubgroupSizeControlProperties, SUBGROUP_SIZE_CONTROL_PROPERTIES);
  if (subgroups != nullptr && identity.least_subgroup != 0) {
    subgroups->minSubgroupSize = identity.least_subgroup;
    subgroups->maxSubgroupSize = 32;
  }
}

void get_more_properties(VkPhysicalDevice physical, VkPhysicalDeviceProperties2* properties) {
  REAL(GetPhysicalDeviceProperties2)(physical, properties);
  get_properties(physical, &properties->properties);
  if (mock->identity) take_identity(properties, *mock->identity);
  if (auto* link = LINK(FloatControlsProperties, FLOAT_CONTROLS_PROPERTIES))
    link->shaderDenormPreserveFloat16 = mock->promises_subnormals;
  auto* subgroups = LINK(SubgroupProperties, SUBGROUP_PROPERTIES);
  if (subgroups != nullptr && !mock->has_subgroup_arithmetic)
    subgroups->supportedOperations = VK_SUBGROUP_FEATURE_BASIC_BIT;
  auto* allocations = LINK(Maintenance3Properties, MAINTENANCE_3_PROPERTIES);
  if (allocations != nullptr && mock->largest_allocation != 0)
    allocations->maxMemoryAllocationSize = mock->largest_allocation;
  auto* buffers = LINK(Maintenance4Properties, MAINTENANCE_4_PROPERTIES);
  if (buffers != nullptr && mock->largest_buffer != 0) buffers->maxBufferSize = mock->largest_buffer;
}

void get_memory(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties* properties) {
  REAL(GetPhysicalDeviceMemoryProperties)(physical, properties);
  for (VkMemoryHeap& heap : properties->memoryHeaps)
    heap.size = mock->heap_bytes != 0 ? mock->heap_bytes : heap.size;
}

void get_budget(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties2* properties) {
  get_memory(physical, &properties->memoryProperties);
  auto* heaps = LINK(MemoryBudgetPropertiesEXT, MEMORY_BUDGET_PROPERTIES_EXT);
  if (heaps == nullptr || !mock->budget) return;
  std::ranges::fill(heaps->heapBudget, mock->budget->first);
  std::ranges::fill(heaps->heapUsage, mock->budget->second);
}

void get_features(VkPhysicalDevice physical, VkPhysicalDeviceFeatures2* features) {
  REAL(GetPhysicalDeviceFeatures2)(physical, features);
  auto* core = find_link<VkPhysicalDeviceVulkan12Features>(
      features, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  if (core != nullptr && !mock->has_addresses) core->bufferDeviceAddress = VK_FALSE;
}

template <class Creator>
VkResult counted(const Creator& create) {
  if (mock->failing_creation-- == 0) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  const VkResult result = create();
  if (result == VK_SUCCESS) ++mock->live_objects;
  return result;
}

VkResult create_device(VkPhysicalDevice physical, const VkDeviceCreateInfo* given,
                       const VkAllocationCallbacks* callbacks, VkDevice* device) {
  VkDeviceCreateInfo info = *given;
  std::vector<const char*> extensions(info.ppEnabledExtensionNames,
                                      info.ppEnabledExtensionNames + info.enabledExtensionCount);
  if (mock->is_portability_subset)
    mock->enables_portability_subset = std::erase(extensions, subset_extension) != 0;
  std::erase(extensions, budget_extension);
  info.enabledExtensionCount = extensions.size();
  info.ppEnabledExtensionNames = extensions.data();
  return counted([&] { return REAL(CreateDevice)(physical, &info, callbacks, device); });
}

void destroy_device(VkDevice device, const VkAllocationCallbacks* callbacks) {
  REAL(DestroyDevice)(device, callbacks);
  --mock->live_objects;
}

VkResult create_shader(VkDevice device, const VkShaderModuleCreateInfo* given,
                       const VkAllocationCallbacks* callbacks, VkShaderModule* shader) {
  const std::vector<uint32_t> code = flushing_subnormals({given->pCode, given->codeSize / sizeof(uint32_t)});
  VkShaderModuleCreateInfo info = *given;
  info.codeSize = code.size() * sizeof(uint32_t);
  info.pCode = code.data();
  return counted([&] { return REAL(CreateShaderModule)(device, &info, callbacks, shader); });
}

VkResult create_pipeline(VkDevice device, VkPipelineCache cache, uint32_t count,
                         const VkComputePipelineCreateInfo* info, const VkAllocationCallbacks* callbacks,
                         VkPipeline* pipeline) {
  ++mock->pipelines;
  return counted(
      [&] { return REAL(CreateComputePipelines)(device, cache, count, info, callbacks, pipeline); });
}

// A GPU may overlap the dispatches between two barriers, and lavapipe never does. So they are held back, and
// recorded last to first. Every command buffer ends with a barrier.
struct Dispatch {
  VkPipeline pipeline;
  VkPipelineLayout layout;
  VkDescriptorSet arguments;
  uint32_t arguments_offset;
  uint32_t first_group;
  std::array<uint32_t, 3> groups;
};
thread_local Dispatch bound;
thread_local std::vector<Dispatch> held_back;

void bind_pipeline(VkCommandBuffer /*commands*/, VkPipelineBindPoint /*point*/, VkPipeline pipeline) {
  bound.pipeline = pipeline;
}

void bind_arguments(VkCommandBuffer /*commands*/, VkPipelineBindPoint /*point*/, VkPipelineLayout layout,
                    uint32_t /*first*/, uint32_t /*sets*/, const VkDescriptorSet* set, uint32_t /*offsets*/,
                    const uint32_t* offset) {
  bound.layout = layout;
  bound.arguments = *set;
  bound.arguments_offset = *offset;
}

void push(VkCommandBuffer /*commands*/, VkPipelineLayout /*layout*/, VkShaderStageFlags /*stages*/,
          uint32_t /*offset*/, uint32_t /*bytes*/, const void* value) {
  bound.first_group = *static_cast<const uint32_t*>(value);
}

void dispatch(VkCommandBuffer /*commands*/, uint32_t x, uint32_t y, uint32_t z) {
  ++mock->dispatches;
  mock->most_groups = std::max({mock->most_groups.load(), x, y, z});
  bound.groups = {x, y, z};
  if (mock->runs_dispatches) held_back.push_back(bound);
}

template <class... Rest>
void barrier(VkCommandBuffer commands, VkPipelineStageFlags before, Rest... rest) {
  for (; !held_back.empty(); held_back.pop_back()) {
    const Dispatch& last = held_back.back();
    REAL(CmdBindPipeline)(commands, VK_PIPELINE_BIND_POINT_COMPUTE, last.pipeline);
    REAL(CmdBindDescriptorSets)
    (commands, VK_PIPELINE_BIND_POINT_COMPUTE, last.layout, 0, 1, &last.arguments, 1, &last.arguments_offset);
    REAL(CmdPushConstants)
    (commands, last.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(uint32_t), &last.first_group);
    REAL(CmdDispatch)(commands, last.groups[0], last.groups[1], last.groups[2]);
  }
  if (before == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT) ++mock->barriers_between_dispatches;
  REAL(CmdPipelineBarrier)(commands, before, rest...);
}

VkResult begin_commands(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
  held_back.clear();  // of a recording that failed
  return REAL(BeginCommandBuffer)(commands, info);
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
  ++mock->submissions;
  mock->last_submitted = fence;
  return mock->is_lost ? VK_ERROR_DEVICE_LOST : REAL(QueueSubmit)(queue, count, info, fence);
}

// As on a device that is really lost, the work has ended once a wait reports it.
VkResult wait(VkDevice device, uint32_t count, const VkFence* fences, VkBool32 all, uint64_t nanoseconds) {
  if (nanoseconds != 0) {
    ++mock->waits;
    mock->last_awaited = fences[0];
  }
  const VkResult result =
      REAL(WaitForFences)(device, count, fences, all, mock->is_lost ? UINT64_MAX : nanoseconds);
  return mock->is_lost ? VK_ERROR_DEVICE_LOST : result;
}

void note(const void* /*info*/) {}
void note(const VkMemoryAllocateInfo* info) { mock->allocated_bytes += info->allocationSize; }
void note(const VkBufferCreateInfo* info) {
  if ((info->usage & VK_BUFFER_USAGE_STORAGE_BUFFER_BIT) != 0)
    mock->most_buffer_bytes = std::max(mock->most_buffer_bytes.load(), info->size);
}

PFN_vkVoidFunction find_function(VkInstance instance, const char* name) {
#define REPLACE(name, function) \
  { "vk" #name, reinterpret_cast<PFN_vkVoidFunction>(static_cast<PFN_vk##name>(function)) }
#define CREATOR(name)                                                                    \
  REPLACE(name, ([](VkDevice device, auto info, auto callbacks, auto object) {           \
            note(info);                                                                  \
            return counted([&] { return REAL(name)(device, info, callbacks, object); }); \
          }))
#define DESTROYER(name)                                             \
  REPLACE(name, ([](VkDevice device, auto object, auto callbacks) { \
            REAL(name)(device, object, callbacks);                  \
            --mock->live_objects;                                   \
          }))
#define OBJECT(kind) CREATOR(Create##kind), DESTROYER(Destroy##kind)
  static const std::map<std::string_view, PFN_vkVoidFunction> replacements{
      REPLACE(CreateInstance, create_instance),
      REPLACE(DestroyInstance, destroy_instance),
      REPLACE(EnumeratePhysicalDevices, list_devices),
      REPLACE(EnumerateDeviceExtensionProperties, list_extensions),
      REPLACE(GetPhysicalDeviceProperties, get_properties),
      REPLACE(GetPhysicalDeviceProperties2, get_more_properties),
      REPLACE(GetPhysicalDeviceMemoryProperties, get_memory),
      REPLACE(GetPhysicalDeviceMemoryProperties2, get_budget),
      REPLACE(GetPhysicalDeviceFeatures2, get_features),
      REPLACE(CreateDevice, create_device),
      REPLACE(DestroyDevice, destroy_device),
      REPLACE(CreateComputePipelines, create_pipeline),
      DESTROYER(DestroyPipeline),
      REPLACE(BeginCommandBuffer, begin_commands),
      REPLACE(CmdBindPipeline, bind_pipeline),
      REPLACE(CmdBindDescriptorSets, bind_arguments),
      REPLACE(CmdPushConstants, push),
      REPLACE(CmdDispatch, dispatch),
      REPLACE(CmdPipelineBarrier, barrier),
      REPLACE(QueueSubmit, submit),
      REPLACE(WaitForFences, wait),
      CREATOR(AllocateMemory),
      DESTROYER(FreeMemory),
      OBJECT(Buffer),
      OBJECT(CommandPool),
      OBJECT(DescriptorPool),
      OBJECT(DescriptorSetLayout),
      OBJECT(Fence),
      OBJECT(PipelineLayout),
      OBJECT(QueryPool),
      OBJECT(Semaphore),
      REPLACE(CreateShaderModule, create_shader),
      DESTROYER(DestroyShaderModule)};
  const auto found = replacements.find(name);
  return found != replacements.end() ? found->second : system_loader()(instance, name);
}

}  // namespace

PFN_vkGetInstanceProcAddr VulkanTest::loader() { return find_function; }

bool VulkanTest::is_required(std::string_view kernel_set) {
  const char* sets = std::getenv("GATEFUSE_TEST_VULKAN");
  return sets != nullptr && std::string_view(sets).find(kernel_set) != std::string_view::npos;
}

void VulkanTest::SetUp() {
  mock = &driver;
  const Census census = backend().census();
  if (census.devices == 0 && !is_required()) GTEST_SKIP() << census.reason;
  ASSERT_GT(census.devices, 0) << census.reason;
}

void VulkanTest::TearDown() {
  EXPECT_EQ(driver.live_objects, 0);
  EXPECT_FALSE(is_required() && !has_validation_layer()) << "the validation layers are not installed";
  driver.complaints.resize(std::min<size_t>(driver.complaints.size(), 5));
  for (const std::string& complaint : driver.complaints) ADD_FAILURE() << complaint;
}

}  // namespace gatefuse::vulkan
