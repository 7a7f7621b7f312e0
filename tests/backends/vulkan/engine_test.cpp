// The C API on a device, a queue and a buffer that belong to an engine.
#include <cstring>

#include "backends/vulkan/allocation.h"
#include "gatefuse/gatefuse.hpp"
#include "mock_driver.h"

namespace gatefuse::vulkan {
namespace {

// Enables nothing but what it must. Its one buffer is in memory that the host can see.
struct Engine {
  explicit Engine(PFN_vkGetInstanceProcAddr loader)
      : instance(loader), connection{instance.api, instance.devices.front()} {
    const Api& api = connection.api;
    Hardware& hardware = connection.hardware;
    hardware.dot_obstacle = hardware.matrix_obstacle = "not wanted";
    connection.own_device = hardware.create_device(api);
    connection.device = connection.own_device.get();
    api.GetDeviceQueue(connection.device, hardware.queue_family, 0, &connection.queue);
    handles = {sizeof(handles),
               instance.handle.get(),
               hardware.handle,
               connection.device,
               connection.queue,
               hardware.queue_family,
               0,
               reinterpret_cast<void (*)()>(loader)};

    buffer = connection.create(
        api.CreateBuffer, api.DestroyBuffer,
        {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
         .size = bytes,
         .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT},
        "make a buffer");
    VkMemoryRequirements needs{};
    api.GetBufferMemoryRequirements(connection.device, buffer.get(), &needs);
    uint32_t type = 0;
    while ((hardware.memory.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) == 0)
      ++type;
    const VkMemoryAllocateFlagsInfo flags{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                          VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    memory =
        connection.create(api.AllocateMemory, api.FreeMemory,
                          {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type}, "allocate");
    check(api.BindBufferMemory(connection.device, buffer.get(), memory.get(), 0), "bind");
    check(api.MapMemory(connection.device, memory.get(), 0, VK_WHOLE_SIZE, 0,
                        reinterpret_cast<void**>(&values)),
          "map");
    const VkBufferDeviceAddressInfo info{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, buffer.get()};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a device address
    address = reinterpret_cast<float*>(api.GetBufferDeviceAddress(connection.device, &info));
  }

  static constexpr size_t bytes = 16384;
  Instance instance;
  Connection connection;
  gf_vulkan_handles handles{};
  Owned<VkDeviceMemory> memory;
  Owned<VkBuffer> buffer;
  float* values = nullptr;
  float* address = nullptr;
};

using VulkanEngine = VulkanTest;

TEST_F(VulkanEngine, RunsAndReplaysOnItsBuffer) {
  const Engine engine(loader());
  const int engine_objects = driver.live_objects;
  {
    const gf::Device device(engine.handles);
    EXPECT_STREQ(device.info().kernel_set, "baseline");
    const std::array<float, 6> inputs{1, 2, 3, 4, /* x */ 1, 10};
    std::memcpy(engine.values, inputs.data(), sizeof(inputs));
    gf_linear first = GF_LINEAR_INIT;
    first.weight = gf::dense(engine.address, GF_F32, {2, 2});
    first.x = gf::dense(engine.address + 4, GF_F32, {1, 2});
    first.out = gf::dense(engine.address + 6, GF_F32, {1, 2});
    gf_linear second = first;
    std::swap(second.x, second.out);
    void* workspace = engine.address + 8;
    const size_t workspace_bytes = device.plan(first).workspace_bytes;
    ASSERT_LE(workspace_bytes, Engine::bytes / 2);

    device.run(first, workspace, workspace_bytes);
    device.synchronize();
    EXPECT_EQ(engine.values[6], 21);
    EXPECT_EQ(engine.values[7], 43);

    const auto replay = device.record({&first.op, &second.op}, workspace, workspace_bytes);
    engine.values[5] = 0;
    replay();
    replay();
    device.synchronize();
    EXPECT_EQ(engine.values[4], 199);
    EXPECT_EQ(engine.values[5], 435);
  }
  EXPECT_EQ(driver.live_objects, engine_objects);
}

TEST_F(VulkanEngine, RefusesWhatItCannotUse) {
  const Engine engine(loader());
  const auto expect_refusal = [&](gf_status status, const char* part, void (*change)(gf_vulkan_handles&),
                                  const char* kernel_set = nullptr) {
    gf_vulkan_handles handles = engine.handles;
    change(handles);
    const gf_device_options options{sizeof(gf_device_options), 0, kernel_set};
    gf_device* device = nullptr;
    EXPECT_EQ(gf_device_open_vulkan(&handles, &options, &device), status);
    EXPECT_NE(std::strstr(gf_last_error(), part), nullptr) << gf_last_error();
    EXPECT_EQ(device, nullptr);
  };
  expect_refusal(GF_INVALID_ARGUMENT, "queue: expected",
                 [](gf_vulkan_handles& handles) { handles.queue = nullptr; });
  expect_refusal(GF_INVALID_ARGUMENT, "queue_family",
                 [](gf_vulkan_handles& handles) { handles.queue_family = 99; });
  expect_refusal(GF_INVALID_ARGUMENT, "handles", [](gf_vulkan_handles& handles) { handles.size = 0; });
  expect_refusal(GF_UNSUPPORTED, "features", [](gf_vulkan_handles& handles) { handles.features = 4; });
  expect_refusal(
      GF_UNSUPPORTED, "got 'dot'", [](gf_vulkan_handles&) {}, "dot");
}

}  // namespace
}  // namespace gatefuse::vulkan
