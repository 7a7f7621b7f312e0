// What the back end makes of GPUs that the mock only describes: their kernel sets and their memory.
#include <algorithm>

#include "backends/vulkan/kernel_sets.h"
#include "base/host.h"
#include "mock_driver.h"

namespace gatefuse::vulkan {
namespace {

constexpr Identity rdna2{0x1002, VK_DRIVER_ID_AMD_PROPRIETARY};
constexpr Identity alchemist{
    .vendor = 0x8086, .driver = VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, .least_subgroup = 8};
constexpr Identity turing{.vendor = 0x10DE, .driver = VK_DRIVER_ID_NVIDIA_PROPRIETARY, .warps = 32};
constexpr size_t mebibyte = size_t{1} << 20;

class VulkanHardware : public VulkanTest {
 protected:
  // As if the device and the build had every set.
  DeviceInfo sets_of(const Identity& identity) {
    driver.identity = identity;
    Hardware hardware = Instance(loader()).devices.front();
    hardware.matrix_obstacle = hardware.dot_obstacle = "";
    hardware.fast_dot = true;
    DeviceInfo info;
    list_kernel_sets(hardware, info);
    return info;
  }

  void expect_default(const Identity& identity, const std::string& kernel_set,
                      const std::string& reason = "") {
    const DeviceInfo info = sets_of(identity);
    EXPECT_EQ(info.kernel_sets.front(), kernel_set) << info.kernel_set_reason;
    EXPECT_NE(info.kernel_set_reason.find(reason), std::string::npos) << info.kernel_set_reason;
    EXPECT_EQ(std::ranges::count(info.kernel_sets, "matrix"), 1);
  }
};

TEST_F(VulkanHardware, MatricesAreTheDefaultOnlyWhereTheyAreRightAndFast) {
  driver.promises_subnormals = true;
  expect_default(rdna2, "dot", "before RDNA3");
  expect_default({0x1002, VK_DRIVER_ID_AMD_OPEN_SOURCE}, "dot", "before RDNA3");
  expect_default({.vendor = 0x1002, .driver = rdna2.driver, .mixed_dot = true}, "matrix");
  expect_default({0x1002, VK_DRIVER_ID_MESA_RADV}, "matrix");
  expect_default(alchemist, "dot", "before Xe2");
  expect_default({.vendor = 0x8086, .driver = alchemist.driver, .least_subgroup = 16}, "matrix");
  expect_default({0x5143, VK_DRIVER_ID_QUALCOMM_PROPRIETARY}, "dot", "Adreno");
  expect_default(turing, "matrix-matmul", "Turing");
  constexpr Identity hopper{.vendor = 0x10DE, .driver = turing.driver, .warps = 64};
  EXPECT_EQ(sets_of(hopper).kernel_sets, (std::vector<std::string>{"matrix", "dot", "baseline"}));
  driver.promises_subnormals = false;
  expect_default(hopper, "dot", "flush");
}

TEST_F(VulkanHardware, FreeMemoryIsWhatTheBudgetLeaves) {
  driver.identity = rdna2;
  driver.budget = {900 * mebibyte, 200 * mebibyte};
  const auto device = open();
  EXPECT_EQ(device->free_memory(), 700 * mebibyte);
  driver.budget = {100 * mebibyte, 200 * mebibyte};
  EXPECT_EQ(device->free_memory(), 0);
  driver.budget = {SIZE_MAX, 200 * mebibyte};
  EXPECT_EQ(device->free_memory(), device->info().memory_bytes - 200 * mebibyte);
}

TEST_F(VulkanHardware, WithoutABudgetItsOwnAllocationsCount) {
  driver.identity = rdna2;
  const auto device = open();
  const Handle memory = device->allocate(3 * mebibyte);
  EXPECT_EQ(device->free_memory(), device->info().memory_bytes - 3 * mebibyte);
}

TEST_F(VulkanHardware, AnIntegratedGpuHasNoMoreThanTheHostUnlessMemoryIsSetAside) {
  driver.heap_bytes = 2 * host_memory_bytes();
  driver.identity = alchemist;
  driver.identity->type = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  EXPECT_LE(open()->free_memory(), host_memory_bytes());
  driver.identity->vendor = rdna2.vendor;
  EXPECT_EQ(open()->free_memory(), driver.heap_bytes);
}

TEST_F(VulkanHardware, KeepsToTheLargestAllocation) {
  driver.identity = rdna2;
  driver.largest_allocation = 16 * mebibyte;
  const auto device = open();
  EXPECT_EQ(device->info().largest_allocation, 16 * mebibyte);
  expect_error(Status::out_of_memory, "allows 16777216 in one piece",
               [&] { device->allocate(16 * mebibyte + 1); });
  EXPECT_EQ(driver.allocated_bytes, 0);
  EXPECT_NE(device->allocate(16 * mebibyte), nullptr);
}

TEST_F(VulkanHardware, NvidiasDriverServesMoreThanItsLargestAllocation) {
  driver.identity = turing;
  driver.largest_allocation = 16 * mebibyte;
  EXPECT_NE(open()->allocate(17 * mebibyte), nullptr);
}

}  // namespace
}  // namespace gatefuse::vulkan
