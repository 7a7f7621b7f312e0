#include "backends/vulkan/hardware.h"

#include <algorithm>
#include <array>

#include "backends/vulkan/shader_code.h"
#include "base/text.h"

namespace gatefuse::vulkan {
namespace {

constexpr const char* dot_extension = "VK_KHR_shader_integer_dot_product";
constexpr const char* matrix_extension = "VK_KHR_cooperative_matrix";
constexpr const char* subgroup_extension = "VK_EXT_subgroup_size_control";
constexpr const char* budget_extension = "VK_EXT_memory_budget";
constexpr const char* portability_extension = "VK_KHR_portability_subset";
constexpr const char* old_compiler = "the glslc of this build is too old for it";

// The chain that both asks for features and enables them.
struct Features {
  Features(bool with_dot, bool with_matrix) {
    chain(head, core);
    if (with_dot) chain(head, dot);
    if (with_matrix) chain(head, matrix);
    if (with_matrix) chain(head, subgroup);
  }
  Features(const Features&) = delete;

  VkPhysicalDeviceFeatures2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan12Features core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceShaderIntegerDotProductFeatures dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceSubgroupSizeControlFeatures subgroup{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
};

// The kernels need sums of f32, and of f16 for storing.
void choose_shapes(const Api& api, Hardware& hardware, uint32_t subgroup) {
  const auto offers = list_of<VkCooperativeMatrixPropertiesKHR>(
      [&](auto... list) { api.GetMatrixProperties(hardware.handle, list...); },
      {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
  const auto offered = [&](const MatrixShape& shape, VkComponentTypeKHR sums) {
    return std::ranges::any_of(offers, [&](const VkCooperativeMatrixPropertiesKHR& offer) {
      return offer.MSize == shape.m && offer.NSize == shape.n && offer.KSize == shape.k &&
             offer.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && offer.BType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
             offer.CType == sums && offer.ResultType == sums && offer.scope == VK_SCOPE_SUBGROUP_KHR;
    });
  };
  const auto first_of = [&](std::initializer_list<MatrixShape> shapes) {
    for (const MatrixShape& shape : shapes) {
      if (shape.m <= subgroup && offered(shape, VK_COMPONENT_TYPE_FLOAT32_KHR) &&
          offered(shape, VK_COMPONENT_TYPE_FLOAT16_KHR))
        return shape;
    }
    return MatrixShape{};
  };
  Capabilities& capabilities = hardware.capabilities;
  // The largest that the kernels' tiles can be cut into.
  capabilities.matrix = first_of({{16, 16, 16, subgroup},
                                  {16, 8, 16, subgroup},
                                  {8, 16, 16, subgroup},
                                  {8, 8, 16, subgroup},
                                  {8, 8, 8, subgroup}});
  // Four lanes share a row in NVIDIA's instruction. To test those kernels, lavapipe can pose as NVIDIA's, and
  // imitates one lane to a row.
  if (subgroup == 32 && capabilities.shared_bytes >= 49152)
    capabilities.direct = first_of({{16, 8, 16, subgroup}});
  if (subgroup == 8 && hardware.is_software() && hardware.properties.vendorID == nvidia)
    capabilities.direct = first_of({{8, 8, 8, subgroup}});
}

std::string examine_matrices(const Api& api, Hardware& hardware, const Features& features) {
  if (features.matrix.cooperativeMatrix == VK_FALSE) return join_text("the device lacks ", matrix_extension);
  if (shader_code("tile_matrix").empty()) return old_compiler;
  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceSubgroupProperties operations{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
  VkPhysicalDeviceSubgroupSizeControlProperties sizes{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
  chain(head, operations);
  chain(head, sizes);
  api.GetPhysicalDeviceProperties2(hardware.handle, &head);
  for (const VkBool32 present :
       {features.core.shaderFloat16, features.core.vulkanMemoryModel,
        features.core.vulkanMemoryModelDeviceScope, features.subgroup.subgroupSizeControl,
        features.subgroup.computeFullSubgroups,
        sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT,
        operations.supportedOperations & VK_SUBGROUP_FEATURE_VOTE_BIT,
        operations.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT}) {
    if (present == 0) return "the device lacks f16, the Vulkan memory model or control of subgroups";
  }
  Capabilities& capabilities = hardware.capabilities;
  const uint32_t subgroup =
      std::clamp(hardware.quirks.matrix_subgroup, sizes.minSubgroupSize, sizes.maxSubgroupSize);
  if (capabilities.most_threads < 256 || capabilities.shared_bytes < 32768 || subgroup > 64 ||
      sizes.maxComputeWorkgroupSubgroups * subgroup < 256) {
    return "the device's workgroups are too small";
  }
  choose_shapes(api, hardware, subgroup);
  return capabilities.matrix.m != 0 ? "" : "the device has no f16 matrices of a suitable shape";
}

void examine_features(const Api& api, Hardware& hardware) {
  const auto extensions = list_of<VkExtensionProperties>(
      [&](auto... list) { api.EnumerateDeviceExtensionProperties(hardware.handle, nullptr, list...); });
  hardware.portability_subset = has_extension(extensions, portability_extension);
  hardware.has_budget = has_extension(extensions, budget_extension);
  hardware.quirks = quirks_of(api, hardware.handle, extensions);
  Features features(has_extension(extensions, dot_extension),
                    has_extension(extensions, matrix_extension) &&
                        has_extension(extensions, subgroup_extension) && api.GetMatrixProperties != nullptr);
  api.GetPhysicalDeviceFeatures2(hardware.handle, &features.head);
  if (features.core.bufferDeviceAddress == VK_FALSE)
    hardware.obstacle = "lacks the feature bufferDeviceAddress";

  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceDriverProperties driver{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
  VkPhysicalDeviceFloatControlsProperties floats{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES};
  VkPhysicalDeviceMaintenance3Properties allocations{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES};
  VkPhysicalDeviceMaintenance4Properties buffers{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES};
  VkPhysicalDeviceShaderIntegerDotProductProperties dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
  VkPhysicalDeviceSubgroupProperties subgroups{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
  buffers.maxBufferSize = VK_WHOLE_SIZE;
  chain(head, driver);
  chain(head, subgroups);
  chain(head, floats);
  chain(head, allocations);
  if (has_extension(extensions, "VK_KHR_maintenance4")) chain(head, buffers);
  if (features.dot.shaderIntegerDotProduct == VK_TRUE) chain(head, dot);
  api.GetPhysicalDeviceProperties2(hardware.handle, &head);
  hardware.description += printable(join_text(", ", driver.driverName, " ", driver.driverInfo));
  hardware.largest_buffer = buffers.maxBufferSize;
  if (!hardware.quirks.exceeds_allocation_limit) {
    // The driver rounds a buffer up to its alignment, and that must fit too.
    constexpr size_t alignment = 65536;
    hardware.largest_allocation = allocations.maxMemoryAllocationSize / alignment * alignment;
  }
  // Without independence, f32 would have to keep its subnormals too, which can be slow.
  hardware.capabilities.keeps_subnormals =
      floats.shaderDenormPreserveFloat16 == VK_TRUE &&
      floats.denormBehaviorIndependence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  hardware.has_timelines = features.core.timelineSemaphore == VK_TRUE;
  hardware.capabilities.has_subgroup_arithmetic =
      subgroups.subgroupSize >= 4 &&
      (subgroups.supportedOperations & VK_SUBGROUP_FEATURE_ARITHMETIC_BIT) != 0;
  hardware.fast_dot = dot.integerDotProduct4x8BitPackedSignedAccelerated == VK_TRUE;

  if (features.dot.shaderIntegerDotProduct == VK_FALSE) {
    hardware.dot_obstacle = join_text("the device lacks ", dot_extension);
  } else if (driver.driverID == VK_DRIVER_ID_MOLTENVK) {
    hardware.dot_obstacle = "Metal has no such instruction";
  } else if (shader_code("tile_dot").empty()) {
    hardware.dot_obstacle = old_compiler;
  }
  hardware.capabilities.has_dots = hardware.dot_obstacle.empty() &&
                                   (hardware.fast_dot || hardware.is_software()) &&
                                   (subgroups.supportedOperations & VK_SUBGROUP_FEATURE_BALLOT_BIT) != 0;
  hardware.matrix_obstacle = examine_matrices(api, hardware, features);
}

}  // namespace

Hardware::Hardware(const Api& api, VkPhysicalDevice physical) : handle(physical) {
  api.GetPhysicalDeviceProperties(physical, &properties);
  api.GetPhysicalDeviceMemoryProperties(physical, &memory);
  description = printable(properties.deviceName);
  const VkPhysicalDeviceLimits& limits = properties.limits;
  capabilities = {std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
                  limits.maxComputeSharedMemorySize, is_software()};

  // Tensors take the first type that is on the device, and Vulkan promises one.
  tensor_heap = std::ranges::find_if(memory.memoryTypes, [](const VkMemoryType& type) {
                  return (type.propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT) != 0;
                })->heapIndex;

  // A queue without graphics leaves the display alone.
  queue_families = list_of<VkQueueFamilyProperties>(
      [&](auto... list) { api.GetPhysicalDeviceQueueFamilyProperties(physical, list...); });
  const auto merit = [](const VkQueueFamilyProperties& family) -> int {
    if ((family.queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) return 0;
    return (family.queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0 ? 3 : 2;
  };
  const auto best = std::ranges::max_element(queue_families, {}, merit);
  queue_family = best - queue_families.begin();
  const auto copier = std::ranges::find_if(queue_families, [](const VkQueueFamilyProperties& family) {
    return (family.queueFlags & ~VkQueueFlags{VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT}) ==
           VK_QUEUE_TRANSFER_BIT;
  });
  copy_family = copier != queue_families.end() ? copier - queue_families.begin() : queue_family;

  if (properties.apiVersion < VK_API_VERSION_1_2) {
    obstacle = join_text("has only Vulkan 1.", VK_API_VERSION_MINOR(properties.apiVersion), ", and not 1.2");
  } else if (best == queue_families.end() || merit(*best) == 0) {
    obstacle = "has no compute queue";
  } else {
    examine_features(api, *this);
  }
}

Owned<VkDevice> Hardware::create_device(const Api& api) const {
  Features features(dot_obstacle.empty(), matrix_obstacle.empty());
  std::vector<const char*> extensions;
  features.core.bufferDeviceAddress = VK_TRUE;
  features.core.timelineSemaphore = has_timelines ? VK_TRUE : VK_FALSE;
  if (portability_subset) extensions.push_back(portability_extension);
  if (has_budget) extensions.push_back(budget_extension);
  if (dot_obstacle.empty()) {
    extensions.push_back(dot_extension);
    features.dot.shaderIntegerDotProduct = VK_TRUE;
  }
  if (matrix_obstacle.empty()) {
    extensions.insert(extensions.end(), {matrix_extension, subgroup_extension});
    features.matrix.cooperativeMatrix = features.core.shaderFloat16 = VK_TRUE;
    features.core.vulkanMemoryModel = features.core.vulkanMemoryModelDeviceScope = VK_TRUE;
    features.subgroup.subgroupSizeControl = features.subgroup.computeFullSubgroups = VK_TRUE;
  }
  const float priority = 1;
  const auto queue_of = [&](uint32_t family) {
    return VkDeviceQueueCreateInfo{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                   .queueFamilyIndex = family,
                                   .queueCount = 1,
                                   .pQueuePriorities = &priority};
  };
  const std::array queues{queue_of(queue_family), queue_of(copy_family)};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features.head,
                                .queueCreateInfoCount = copy_family != queue_family ? 2U : 1U,
                                .pQueueCreateInfos = queues.data(),
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(api.CreateDevice(handle, &info, nullptr, &device), "open the device");
  return {device, [destroy = api.DestroyDevice](VkDevice own) { destroy(own, nullptr); }};
}

}  // namespace gatefuse::vulkan
