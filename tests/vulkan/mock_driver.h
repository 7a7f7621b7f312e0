// A Vulkan loader that passes calls on to the real one, under the validation layers. On the way it can report
// a smaller device, make calls fail, and count what happens.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <mutex>

#include "backends/vulkan/instance.h"
#include "backends/vulkan/vulkan_backend.h"

namespace gatefuse::vulkan {

struct MockDriver {
  // What it pretends.
  std::function<void(VkPhysicalDeviceProperties&)> change_properties;
  VkDeviceSize largest_buffer = 0;  // 0 keeps the device's
  bool has_driver = true;
  bool has_devices = true;
  bool has_addresses = true;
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
  std::atomic<int> dispatches = 0;
  std::atomic<uint32_t> most_groups = 0;
  std::atomic<uint64_t> allocated_bytes = 0;
  std::atomic<uint64_t> most_buffer_bytes = 0;
  std::mutex mutex;
  std::vector<std::string> complaints;  // of the validation layers
};

// Fails a test that leaks an object or draws a complaint. Without a device, the layers or a kernel set, tests
// are skipped, unless GATEFUSE_TEST_VULKAN lists the kernel sets that must be there.
class VulkanTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static PFN_vkGetInstanceProcAddr loader();
  static Opener make_opener() { return opener_through(reinterpret_cast<Loader>(loader())); }
  static std::unique_ptr<Device> open(const DeviceOptions& options = {}) { return make_opener()(options); }
  static bool is_required(std::string_view kernel_set = "");

  MockDriver driver;
};

}  // namespace gatefuse::vulkan
