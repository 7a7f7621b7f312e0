#include "backends/vulkan/quirks.h"

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t amd = 0x1002;
constexpr uint32_t intel = 0x8086;
constexpr uint32_t qualcomm = 0x5143;

}  // namespace

// Vulkan names no generations, so each is known by a property that changed with it.
Quirks quirks_of(const Api& api, VkPhysicalDevice physical,
                 const std::vector<VkExtensionProperties>& extensions) {
  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceDriverProperties driver{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
  VkPhysicalDeviceShaderIntegerDotProductProperties dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
  VkPhysicalDeviceSubgroupSizeControlProperties subgroups{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV multiprocessor{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  chain(head, driver);
  if (has_extension(extensions, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) chain(head, dot);
  if (has_extension(extensions, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) chain(head, subgroups);
  if (has_extension(extensions, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(head, multiprocessor);
  api.GetPhysicalDeviceProperties2(physical, &head);
  const uint32_t vendor = head.properties.vendorID;
  const VkDriverId id = driver.driverID;

  Quirks quirks;
  if ((id == VK_DRIVER_ID_AMD_PROPRIETARY || id == VK_DRIVER_ID_AMD_OPEN_SOURCE) &&
      dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated == VK_FALSE) {
    quirks.against_matrices = "AMD's drivers report them before RDNA3 too, where there are none";
  }
  if (vendor == intel) {
    quirks.matrix_subgroup = 8;  // or its narrowest
    if (subgroups.minSubgroupSize < 16) quirks.against_matrices = "they are slow on Intel's GPUs before Xe2";
  }
  if (vendor == qualcomm && !has_extension(extensions, "VK_QCOM_cooperative_matrix_conversion"))
    quirks.against_matrices = "this Adreno has no matrix units";
  if (vendor == nvidia && multiprocessor.shaderWarpsPerSM == 32)
    quirks.against_matrix_attention = "NVIDIA's compiler can get attention wrong on Turing";

  quirks.exceeds_allocation_limit = id == VK_DRIVER_ID_NVIDIA_PROPRIETARY || id == VK_DRIVER_ID_MESA_LLVMPIPE;
  // The firmware may set most of the memory aside for an AMD GPU, and the host then never sees it.
  const VkPhysicalDeviceType type = head.properties.deviceType;
  quirks.shares_host_memory = type == VK_PHYSICAL_DEVICE_TYPE_CPU ||
                              (type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU && vendor != amd);
  return quirks;
}

}  // namespace gatefuse::vulkan
