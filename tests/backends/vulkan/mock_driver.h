// A Vulkan loader that passes calls on to the real one, under the validation layers. On the way it can report
// another device, flush f16 subnormals, reorder dispatches, make calls fail, and count what happens.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "backends/vulkan/instance.h"
#include "backends/vulkan/vulkan_backend.h"

namespace gatefuse::vulkan {

// What a GPU's maker and generation are known by.
struct Identity {
  uint32_t vendor;
  VkDriverId driver;
  VkPhysicalDeviceType type = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  bool mixed_dot = false;
  uint32_t least_subgroup = 0;  // 0 keeps the device's
  uint32_t warps = 0;           // of an NVIDIA multiprocessor
};

struct MockDriver {
  // What it pretends.
  std::function<void(VkPhysicalDeviceProperties&)> change_properties;
  std::optional<Identity> identity;
  std::optional<std::pair<VkDeviceSize, VkDeviceSize>> budget;  // and how much of it is used
  VkDeviceSize largest_buffer = 0;                              // in these three, 0 keeps the device's
  VkDeviceSize largest_allocation = 0;
  VkDeviceSize heap_bytes = 0;
  bool promises_subnormals = false;  // to shaders that ask; those of all others are flushed
  bool has_driver = true;
  bool has_devices = true;
  bool has_addresses = true;
  bool has_subgroup_arithmetic = true;
  bool is_portability_subset = false;
  bool runs_dispatches = true;
  std::atomic<bool> is_lost = false;
  std::atomic<int> failing_creation = -1;  // counts down; the call that finds 0 runs out of memory

  // What it saw.
  bool validates = false;
  bool enumerates_portability = false;
  bool enables_portability_subset = false;
  std::atomic<int> live_objects = 0;
  std::atomic<int> pipelines = 0;
  std::atomic<int> submissions = 0;
  std::atomic<int> waits = 0;  // for a fence, with a time limit above 0
  std::atomic<VkFence> last_submitted = VK_NULL_HANDLE;
  std::atomic<VkFence> last_awaited = VK_NULL_HANDLE;
  std::atomic<int> dispatches = 0;
  std::atomic<int> barriers_between_dispatches = 0;
  std::atomic<uint32_t> most_groups = 0;
  std::atomic<uint64_t> allocated_bytes = 0;
  std::atomic<uint64_t> most_buffer_bytes = 0;
  std::mutex mutex;
  std::vector<std::string> complaints;  // of the validation layers
};

template <class Action>
void expect_error(Status status, std::string_view part, const Action& action) {
  try {
    action();
    ADD_FAILURE() << "expected an error with: " << part;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status) << error.what();
    EXPECT_NE(std::string_view(error.what()).find(part), std::string::npos) << error.what();
  }
}

// Fails a test that leaks an object or draws a complaint. Without a device, the layers or a kernel set, tests
// are skipped, unless GATEFUSE_TEST_VULKAN lists the kernel sets that must be there.
class VulkanTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static PFN_vkGetInstanceProcAddr loader();
  static Opener make_opener() { return opener_through(reinterpret_cast<Loader>(loader())); }
  // What the device does while it opens is not counted.
  std::unique_ptr<Device> open(const DeviceOptions& options = {}) {
    std::unique_ptr<Device> device = make_opener()(options);
    driver.pipelines = driver.submissions = driver.waits = 0;
    return device;
  }
  static bool is_required(std::string_view kernel_set = "");

  MockDriver driver;
};

}  // namespace gatefuse::vulkan
