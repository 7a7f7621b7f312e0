// A device that works in the host's memory leaves one copy of a file's weights there.
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "base/mapped_file.h"
#include "base/output_file.h"
#include "mock_driver.h"
#include "support/decoder_helpers.h"
#include "weights/placement.h"

namespace gatefuse::vulkan {
namespace {

class VulkanSharedMemory : public VulkanTest {
 protected:
  // Uploads a file, and gives the share of its pages that are in memory afterwards.
  double share_left(VkPhysicalDeviceType type) {
    driver.identity = {.vendor = 0x106B, .driver = VK_DRIVER_ID_MOLTENVK, .type = type};
    const auto device = open();
    std::vector<std::byte> weights(size_t{32} << 20, std::byte{7});
    // Not in the temporary folder, which may itself be memory.
    const std::string path = join_text("weights-", getpid());
    OutputFile output(path);
    output.write(weights);
    output.commit();
    const MappedFile file(path);
    std::filesystem::remove(path);
    const std::span bytes = file.bytes();
    auto* start = const_cast<std::byte*>(bytes.data());
    allow_private_writes(bytes);
    start[5] = weights[5] = std::byte{9};

    const Handle memory = device->allocate(bytes.size());
    device->upload(memory.get(), start, bytes.size(), nullptr);
    std::vector<unsigned char> present(bytes.size() / sysconf(_SC_PAGESIZE));
    EXPECT_EQ(mincore(start, bytes.size(), present.data()), 0);

    std::vector<std::byte> copy(bytes.size());
    device->download(copy.data(), memory.get(), copy.size(), nullptr);
    EXPECT_TRUE(copy == weights);
    EXPECT_TRUE(std::ranges::equal(bytes, weights));
    return static_cast<double>(std::ranges::count(present, 1)) / static_cast<double>(present.size());
  }
};

TEST_F(VulkanSharedMemory, AnIntegratedGpuTakesTheFilesPlace) {
  EXPECT_LT(share_left(VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU), 0.2);
}

TEST_F(VulkanSharedMemory, ADiscreteGpuLeavesTheFileCached) {
  EXPECT_GT(share_left(VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU), 0.8);
}

TEST_F(VulkanSharedMemory, OnlyADiscreteGpuGetsACacheOfExpertsUnasked) {
  const engine::Loaded loaded("qwen3moe");
  for (const auto type : {VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU}) {
    driver.identity = {.vendor = 0x106B, .driver = VK_DRIVER_ID_MOLTENVK, .type = type};
    const auto device = open();
    const auto place = [&](size_t room) {
      return weights::plan_placement(loaded.model.weights, *device, {.room = room});
    };
    const weights::Placement tight = place(place(SIZE_MAX).device_bytes() - 1);
    EXPECT_EQ(tight.cache.slots() != 0, type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU);
    EXPECT_EQ(tight.host_layers != 0, type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU);
  }
}

}  // namespace
}  // namespace gatefuse::vulkan
