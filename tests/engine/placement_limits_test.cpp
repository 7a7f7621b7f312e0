// What a model's placement makes of a device's limits and remarks, before anything is allocated.
#include "backends/devices.h"
#include "engine/decoder.h"
#include "models/registry.h"
#include "support/file_helpers.h"
#include "support/tiny_language_model.h"

namespace gatefuse::decoder {
namespace {

// It only plans.
struct DescribedDevice final : Device {
  DescribedDevice() { facts.host_memory = false; }
  const DeviceInfo& info() const override { return facts; }
  size_t free_memory() const override { return free; }
  Plan plan_checked(const Operation& /*operation*/) const override { return {workspace_bytes}; }
  void run_checked(const Operation& /*operation*/, const Execution& /*execution*/) override { FAIL(); }

  DeviceInfo facts = open_device("cpu")->info();
  size_t free = facts.memory_bytes;
  size_t workspace_bytes = 0;
};

class PlacementLimits : public testing::Test {
 protected:
  Placement place(const Options& options) const { return placement_of(model_, device_, options); }

  std::vector<std::byte> bytes_ = TinyLanguageModel("qwen3moe").seeded(1).to_bytes();
  gguf::File file_{bytes_, "tiny"};
  Model model_ = read_model(file_);
  DescribedDevice device_;
};

TEST_F(PlacementLimits, APieceBeyondTheLargestAllocationIsRefusedWithARemedy) {
  const auto expect_refusal = [&](const char* remedy, const Options& options) {
    expect_error(Status::out_of_memory, remedy, [&] { place(options); });
  };
  size_t& limit = device_.facts.largest_allocation;
  limit = 1 << 20;
  const Options small{.context = 4, .chunk_tokens = 1};
  EXPECT_EQ(place(small).host_layers, 0);
  expect_refusal("--context", {.context = 1 << 16, .chunk_tokens = 1});
  device_.workspace_bytes = limit + 1;
  expect_refusal("working memory", small);
  device_.workspace_bytes = 0;

  Tensor& bank = model_.layers.back().block.weights.experts.down;
  limit = bank.bytes() - 1;
  model_.embedding = model_.output = model_.output.slice(0, 0, 1);
  expect_refusal("--cpu-experts all", small);
  const Placement on_host = place({.context = 4, .chunk_tokens = 1, .host_layers = INT32_MAX});
  EXPECT_EQ(on_host.host_layers, model_.layers.size());
  limit = model_.output.bytes() - 1;
  expect_refusal("smaller quantization", small);
}

TEST_F(PlacementLimits, ExpertsVisitOnlyIfABlockFitsOneAllocation) {
  const Options options{.host_layers = INT32_MAX, .threads = 1};
  // Gaps between the experts make a block the largest piece. Nothing reads them.
  for (Layer& layer : model_.layers) layer.block.weights.experts.down.strides[0] = 1 << 28;
  device_.free = size_t{1} << 40;
  ASSERT_GT(place(options).visit_bytes, size_t{1} << 28);
  device_.facts.largest_allocation = size_t{1} << 28;
  EXPECT_EQ(place(options).visit_bytes, 0);
}

TEST_F(PlacementLimits, AFullDeviceHasNoRoom) {
  device_.free = 0;
  expect_error(Status::out_of_memory, "has room for 0.00 MB", [&] { place({}); });
}

TEST_F(PlacementLimits, TheTextSaysWhichDeviceWasPassedOver) {
  device_.facts.passed_over = "cuda:0 is not used (no code)";
  EXPECT_TRUE(place({}).text(model_, device_.facts).ends_with("memory; cuda:0 is not used (no code)"));
}

}  // namespace
}  // namespace gatefuse::decoder
