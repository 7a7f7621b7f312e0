// How the back end meets drivers that are absent, small or failing, and what it asks of them.
#include <numeric>
#include <set>
#include <thread>

#include "backends/cpu/cpu_backend.h"
#include "backends/devices.h"
#include "backends/vulkan/shader_code.h"
#include "device/streams.h"
#include "mock_driver.h"

namespace gatefuse::vulkan {
namespace {

using VulkanDevice = VulkanTest;

// A small call with its memory: it splits three numbers into three arrays.
struct Split {
  explicit Split(Device& owner) : device(owner), memory(owner.allocate(sizeof(Values))) {
    const Tensor all = Tensor::dense(memory.get(), Type::f32, {1, 6});
    call = SplitQkv{all.slice(1, 0, 3), all.slice(1, 3, 1), all.slice(1, 4, 1), all.slice(1, 5, 1)};
  }

  void expect_works(const std::function<void()>& run) const {
    Values values{1, 2, 3};
    device.upload(memory.get(), values.data(), sizeof(values), nullptr);
    run();
    device.download(values.data(), memory.get(), sizeof(values), nullptr);
    EXPECT_EQ(values, (Values{1, 2, 3, 1, 2, 3}));
  }
  void expect_works() const {
    expect_works([&] { device.run(call, {}); });
  }

  using Values = std::array<float, 6>;
  Device& device;
  Handle memory;
  Operation call;
};

TEST_F(VulkanDevice, TheValidationLayersAreListening) {
  const Instance instance(loader());
  if (!driver.validates && !is_required()) GTEST_SKIP() << "the validation layers are not installed";
  const Owned<VkDevice> device = instance.devices.front().create_device(instance.api);
  const VkBufferCreateInfo empty{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO};
  VkBuffer buffer = VK_NULL_HANDLE;
  ASSERT_TRUE(driver.validates);
  EXPECT_NE(instance.api.CreateBuffer(device.get(), &empty, nullptr, &buffer), VK_SUCCESS);
  EXPECT_FALSE(driver.complaints.empty());
  driver.complaints.clear();
}

TEST_F(VulkanDevice, SaysWhyThereIsNone) {
  const auto expect_refusal = [&](const char* reason) {
    expect_error(Status::unsupported, reason, [&] { open(); });
  };
  driver.has_addresses = false;
  expect_refusal("lacks the feature bufferDeviceAddress");
  driver.change_properties = [](VkPhysicalDeviceProperties& properties) {
    properties.apiVersion = VK_API_VERSION_1_1;
  };
  expect_refusal("has only Vulkan 1.1");
  driver.has_devices = false;
  expect_refusal("find no device");
  driver.has_driver = false;
  expect_refusal("no Vulkan driver");
}

TEST_F(VulkanDevice, SoftwareIsNeverTheDefault) {
  const Census census = backend().census();
  const bool has_gpu = census.devices > census.emulated;
  EXPECT_EQ(census.emulated != 0, Instance(loader()).devices.back().is_software());
  EXPECT_EQ(open_best_device(std::array{backend(), cpu::backend()})->info().name,
            has_gpu ? "vulkan:0" : "cpu");
  EXPECT_EQ(survey_backends().back().backend, has_gpu ? "reference" : "vulkan");
  EXPECT_EQ(open_device("vulkan")->info().name, "vulkan:0");
}

TEST_F(VulkanDevice, TakesAPortabilityDevice) {
  driver.is_portability_subset = true;
  const auto device = open();
  EXPECT_TRUE(driver.enumerates_portability);
  EXPECT_TRUE(driver.enables_portability_subset);
}

// So they ask for nothing outside the portability subset, and for subgroups only in their second form.
TEST(VulkanShaders, TheBaselineNeedsOnlyAddresses) {
  constexpr uint32_t declaration = 2 << 16 | 17;  // OpCapability
  constexpr uint32_t shader = 1;
  constexpr uint32_t subgroups = 61;
  constexpr uint32_t subgroup_arithmetic = 63;
  constexpr uint32_t addresses = 5347;
  for (const char* name : {GATEFUSE_BASELINE_SHADERS}) {
    const std::span<const uint32_t> code = shader_code(name);
    std::set<uint32_t> capabilities;
    for (size_t word = 5; word < code.size() && code[word] == declaration; word += 2)
      capabilities.insert(code[word + 1]);
    std::set expected{shader, addresses};
    if (std::string_view(name).ends_with("_subgroups")) expected.insert({subgroups, subgroup_arithmetic});
    EXPECT_EQ(capabilities, expected) << name;
  }
}

TEST_F(VulkanDevice, MakesAPipelineOnceAndOnFirstUse) {
  const auto device = open();
  const Split split(*device);
  device->plan(split.call);
  EXPECT_EQ(driver.pipelines, 0);
  split.expect_works();
  split.expect_works();
  EXPECT_EQ(driver.pipelines, 1);
}

TEST_F(VulkanDevice, ReplaysAChainAsOneSubmission) {
  const auto device = open();
  const Split split(*device);
  const Replay replay = device->record(std::vector<Operation>(100, split.call), {});
  EXPECT_EQ(driver.submissions, 0);
  const int recorded = driver.dispatches;
  for (int i = 0; i < 3; ++i) replay();
  EXPECT_EQ(driver.submissions, 3);
  split.expect_works(replay);
  EXPECT_EQ(driver.dispatches, recorded);
}

TEST_F(VulkanDevice, ManyCallsWithoutAWaitHoldBoundedMemory) {
  const auto device = open();
  const Split split(*device);
  split.expect_works([&] {
    for (int i = 0; i < 2000; ++i) device->run(split.call, {});
  });
  EXPECT_LT(driver.allocated_bytes, 32 << 20);
}

TEST_F(VulkanDevice, CopiesThroughABoundedBuffer) {
  driver.largest_buffer = 2 << 20;
  const auto device = open();
  std::vector<uint32_t> sent(10'000'001);
  std::iota(sent.begin(), sent.end(), 0);
  const size_t bytes = sent.size() * sizeof(uint32_t);
  const Handle memory = device->allocate(bytes + 1);
  std::byte* odd = static_cast<std::byte*>(memory.get()) + 1;
  device->upload(odd, sent.data(), bytes, nullptr);
  std::vector<uint32_t> received(sent.size());
  device->download(received.data(), odd, bytes, nullptr);
  EXPECT_TRUE(received == sent);
  EXPECT_LT(driver.allocated_bytes, bytes + (9 << 20));
}

TEST_F(VulkanDevice, QueuesAllCopiesOfACallAsOneSubmission) {
  driver.largest_buffer = 5000;
  const auto device = open();
  constexpr size_t half = 10'001;
  const Handle staging = device->allocate_staging(4 * half);
  const Handle memory = device->allocate(4 * half);
  auto* host = static_cast<uint8_t*>(staging.get());
  auto* far = static_cast<uint8_t*>(memory.get());
  for (size_t i = 0; i < 2 * half; ++i) host[i] = static_cast<uint8_t>(i % 251);
  // Each call swaps the halves.
  const auto swap = [&](Direction direction, uint8_t* to, const uint8_t* from) {
    const std::array copies{Copy{to, from + half, half}, Copy{to + half, from, half},
                            Copy{nullptr, nullptr, 0}};
    device->queue_copies(direction, copies, nullptr);
  };
  swap(Direction::upload, far, host);
  swap(Direction::within, far + 2 * half, far);
  swap(Direction::download, host + 2 * half, far + 2 * half);
  device->queue_copies(Direction::upload, {}, nullptr);
  EXPECT_EQ(driver.submissions, 3);
  EXPECT_EQ(driver.waits, 0);
  device->mark(nullptr)();
  EXPECT_TRUE(std::equal(host, host + half, host + 3 * half));
  EXPECT_TRUE(std::equal(host + half, host + 2 * half, host + 2 * half));
}

TEST_F(VulkanDevice, KeepsTwoStepsInFlight) {
  const auto device = open();
  const Split split(*device);
  const Handle staging = device->allocate_staging(2 * sizeof(Split::Values));
  auto* steps = static_cast<Split::Values*>(staging.get());
  const Replay replay = device->record({&split.call, 1}, {});
  std::array<Event, 2> events{device->mark(nullptr), device->mark(nullptr)};
  for (int step = 0; step < 600; ++step) {
    Split::Values& values = steps[step % 2];
    events[step % 2]();
    const auto number = static_cast<float>(step);
    if (step >= 2) {
      ASSERT_EQ(values, (Split::Values{number - 2, 7, 8, number - 2, 7, 8}));
    }
    values = {number, 7, 8};
    device->queue_copies(Direction::upload, std::array{Copy{split.memory.get(), &values, sizeof(values)}},
                         nullptr);
    replay();
    device->queue_copies(Direction::download, std::array{Copy{&values, split.memory.get(), sizeof(values)}},
                         nullptr);
    events[step % 2] = device->mark(nullptr);
  }
  EXPECT_LT(driver.live_objects, 100);
}

TEST_F(VulkanDevice, AStreamForCopiesTakesTurnsWithTheKernelsAndNoWaitOfTheHost) {
  const auto device = open();
  const Handle stream = copy_stream_of(*device);
  ASSERT_TRUE(stream);
  const Split split(*device);
  const Handle staging = device->allocate_staging(2 * sizeof(Split::Values));
  auto* steps = static_cast<Split::Values*>(staging.get());
  steps[0] = {1, 2, 3};
  steps[1] = {4, 5, 6};
  for (Split::Values& values : std::span(steps, 2)) {
    device->queue_copies(Direction::upload, std::array{Copy{split.memory.get(), &values, sizeof(values)}},
                         stream.get());
    device->queue_wait(nullptr, stream.get());
    device->run(split.call, {});
    device->queue_wait(stream.get(), nullptr);
    device->queue_copies(Direction::download, std::array{Copy{&values, split.memory.get(), sizeof(values)}},
                         stream.get());
  }
  for (const Probe is_done = probe_of(*device, stream.get()); !is_done();) std::this_thread::yield();
  EXPECT_EQ(driver.waits, 0);
  EXPECT_EQ(steps[0], (Split::Values{1, 2, 3, 1, 2, 3}));
  EXPECT_EQ(steps[1], (Split::Values{4, 5, 6, 4, 5, 6}));
}

TEST_F(VulkanDevice, AnEventWaitsOnlyForWhatCameBeforeIt) {
  const auto device = open();
  const Split split(*device);
  device->run(split.call, {});
  const Event event = device->mark(nullptr);
  VkFence before = driver.last_submitted;
  device->run(split.call, {});
  event();
  EXPECT_EQ(driver.waits, 1);
  EXPECT_EQ(driver.last_awaited, before);
  EXPECT_NE(driver.last_submitted, before);
}

TEST_F(VulkanDevice, QueuesNoCopyIfAnAddressIsWrong) {
  const auto device = open();
  const Handle memory = device->allocate(64);
  const Handle staging = device->allocate_staging(32);
  std::array<std::byte, 32> ordinary{};
  const auto expect_refusal = [&](const char* reason, const Copy& copy) {
    expect_error(Status::invalid_argument, reason, [&] {
      device->queue_copies(Direction::upload, std::array{Copy{memory.get(), staging.get(), 4}, copy},
                           nullptr);
    });
  };
  expect_refusal("32 bytes within this device's staging memory", {memory.get(), ordinary.data(), 32});
  expect_refusal("33 bytes within this device's staging memory", {memory.get(), staging.get(), 33});
  expect_refusal("memory that this device allocated", {ordinary.data(), staging.get(), 32});
  EXPECT_EQ(driver.submissions, 0);
}

TEST_F(VulkanDevice, RefusesAddressesThatAreNotItsOwn) {
  const auto device = open();
  const Split split(*device);
  std::array<float, 9> host{};
  SplitQkv call = std::get<SplitQkv>(split.call);
  call.qkv.data = host.data();
  expect_error(Status::invalid_argument, "expected memory that vulkan:0 allocated",
               [&] { device->run(call, {}); });
  expect_error(Status::invalid_argument, "36 bytes",
               [&] { device->upload(split.memory.get(), host.data(), sizeof(host), nullptr); });
  EXPECT_EQ(driver.submissions, 0);
  split.expect_works();
}

TEST_F(VulkanDevice, CutsALongPrefillIntoShortSubmissions) {
  driver.runs_dispatches = false;
  const auto device = open({.kernel_set = "baseline"});
  constexpr int64_t tokens = 65536;
  const Handle memory = device->allocate(2 * tokens * 2 * 128 * 2);
  const Tensor both = Tensor::dense(memory.get(), Type::f16, {2, tokens, 2, 128});
  const Tensor input = both.slice(0, 0, 1);
  const Attention call{.q = input, .k = input, .v = input, .out = both.slice(0, 1, 1)};
  const size_t bytes = device->plan(call).workspace_bytes;
  const Handle workspace = device->allocate(bytes);
  device->run(call, {nullptr, workspace.get(), bytes});
  const double operations = 4.0 * tokens * tokens * 2 * 128;
  EXPECT_LE(operations / driver.submissions, 1e11);
}

TEST_F(VulkanDevice, TooLargeAnAllocationIsAnError) {
  const auto device = open();
  for (const size_t bytes : {size_t{1} << 50, SIZE_MAX})
    expect_error(Status::out_of_memory, join_text("allocate ", bytes, " bytes"),
                 [&] { device->allocate(bytes); });
  Split(*device).expect_works();
}

// Each object in turn cannot be made. The same device must then work, or the next one.
TEST_F(VulkanDevice, SurvivesRunningOutOfMemoryAnywhere) {
  driver.runs_dispatches = false;
  const Opener opener = make_opener();
  const auto work = [](Device& device) {
    const Split split(device);
    float value = 0;
    device.upload(split.memory.get(), &value, sizeof(value), nullptr);
    const Handle staging = device.allocate_staging(sizeof(value));
    device.queue_copies(Direction::download,
                        std::array{Copy{staging.get(), split.memory.get(), sizeof(value)}}, nullptr);
    device.run(split.call, {});
    device.record({&split.call, 1}, {})();
    device.profile({&split.call, 1}, {});
  };
  int failures = 0;
  for (int creation = 0; driver.failing_creation < 0; ++creation) {
    const int before = driver.live_objects;
    std::unique_ptr<Device> device;
    driver.failing_creation = creation;
    try {
      device = opener({});
      work(*device);
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), Status::out_of_memory) << error.what();
      ++failures;
      if (device) work(*device);
    }
    device.reset();
    EXPECT_EQ(driver.live_objects, before) << creation;
  }
  EXPECT_GE(failures, 12);
}

TEST_F(VulkanDevice, ALostDeviceFailsEveryCallAndCanBeOpenedAgain) {
  const Opener opener = make_opener();
  for (const bool found_by_waiting : {false, true}) {
    const auto device = opener({});
    const Split split(*device);
    const Replay replay = device->record({&split.call, 1}, {});
    if (found_by_waiting) replay();
    driver.is_lost = true;
    const auto expect_loss = [](const auto& action) {
      expect_error(Status::device_error, "the device is lost", action);
    };
    expect_loss([&] { found_by_waiting ? device->synchronize(nullptr) : replay(); });
    driver.is_lost = false;
    float value = 0;
    expect_loss([&] { device->run(split.call, {}); });
    expect_loss([&] { device->download(&value, split.memory.get(), sizeof(value), nullptr); });
    expect_loss([&] { device->synchronize(nullptr); });
    expect_loss(replay);
    expect_loss(device->mark(nullptr));
    Split(*open_device("cpu")).expect_works();
    Split(*opener({})).expect_works();
  }
}

}  // namespace
}  // namespace gatefuse::vulkan
