// What a model's setup makes of a device's memory, limits and remarks, before anything is allocated.
#include "backends/devices.h"
#include "engine/decoder.h"
#include "engine/engine.h"
#include "models/registry.h"
#include "support/described_device.h"
#include "support/file_helpers.h"
#include "support/tiny_language_model.h"

namespace gatefuse::engine {
namespace {

class Setups : public testing::Test {
 protected:
  weights::Placement place(const Options& options) const {
    return Decoder::plan(model_, device_, options).placement;
  }

  std::vector<std::byte> bytes_ = TinyLanguageModel("qwen3moe").seeded(1).to_bytes();
  gguf::File file_{bytes_, "tiny"};
  models::Model model_ = models::read_model(file_);
  DescribedDevice device_;
};

TEST_F(Setups, APieceBeyondTheLargestAllocationIsRefusedWithARemedy) {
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

  Tensor& bank = model_.weights.feed_forwards.back().weights.experts.down;
  limit = bank.bytes() - 1;
  Tensor& output = model_.weights.tensors[model_.head.matrix.index];
  model_.weights.tensors[model_.embedding.table.index] = output = output.slice(0, 0, 1);
  expect_refusal("--cpu-experts all", small);
  const weights::Placement on_host =
      place({.context = 4, .chunk_tokens = 1, .host_layers = INT32_MAX, .page_tokens = 16});
  EXPECT_EQ(on_host.host_layers, model_.layers);
  limit = output.bytes() - 1;
  expect_refusal("smaller quantization", small);
}

TEST_F(Setups, ExpertsVisitOnlyIfABlockFitsOneAllocation) {
  const Options options{.host_layers = INT32_MAX, .threads = 1};
  // Gaps between the experts make a block the largest piece. Nothing reads them.
  for (weights::MoeBlock& block : model_.weights.feed_forwards)
    block.weights.experts.down.strides[0] = 1 << 28;
  device_.free = size_t{1} << 40;
  ASSERT_GT(place(options).visit_bytes, size_t{1} << 28);
  device_.facts.largest_allocation = size_t{1} << 28;
  EXPECT_EQ(place(options).visit_bytes, 0);
}

TEST_F(Setups, AFullDeviceHasNoRoom) {
  device_.free = 0;
  expect_error(Status::out_of_memory, "has room for 0.00 MB", [&] { place({}); });
}

TEST_F(Setups, SaysWhatWouldMakeTheModelFit) {
  const size_t whole = Decoder::plan(model_, device_, {.context = 256}).device_bytes();
  for (const auto& [words, options] : std::initializer_list<std::pair<const char*, Options>>{
           {"; choose a smaller context, or", {.context = 1 << 20, .device_budget = whole}},
           {"or fewer sequences", {.sequences = 4096, .device_budget = whole}},
           {"how many experts stay",
            {.context = 256, .chunk_tokens = 256, .host_layers = 0, .device_budget = whole - 1}},
           {"; take a smaller quantization", {.device_budget = 1}}}) {
    expect_error(Status::out_of_memory, words, [&, &options = options] { place(options); });
  }
}

TEST_F(Setups, TheContextIsTheTrainedLengthOrWhatTheMemoryHolds) {
  model_.trained_context = 1 << 18;
  const engine::Setup ample = Engine::plan(model_, device_, {.device_budget = size_t{1} << 34});
  EXPECT_EQ(std::tuple(ample.context, ample.cache_tokens, ample.sequences), std::tuple(1 << 18, 1 << 18, 16));

  const Options tight{.device_budget = ample.device_bytes() - ample.state_bytes / 2};
  const engine::Setup half = Engine::plan(model_, device_, tight);
  EXPECT_TRUE(half.context > (1 << 18) / 3 && half.context <= 1 << 17) << half.context;
  EXPECT_LE(half.device_bytes(), tight.device_budget);
  EXPECT_EQ(half.placement.host_layers, 0);
  EXPECT_TRUE(
      half.text.ends_with(join_text("a context of ", half.context, " tokens, of the trained 262144")));
  EXPECT_GT(
      Engine::plan(model_, device_, {.kv_type = Type::q8_0, .device_budget = tight.device_budget}).context,
      half.context * 3 / 2);

  device_.facts.largest_allocation = size_t{1} << 24;
  EXPECT_EQ(Engine::plan(model_, device_, {.device_budget = size_t{1} << 34}).context, 1 << 17);
}

TEST_F(Setups, LessMemoryHalvesTheContextAndTheStepsAndNeverMovesAnInvariantLayerToTheCpu) {
  model_.trained_context = 8192;
  Options options{.arithmetic = {.batch_invariant = true}};
  engine::Setup last = Engine::plan(model_, device_, options);
  for (options.gpu_budget = last.device_bytes();; options.gpu_budget -= options.gpu_budget / 32) {
    try {
      const engine::Setup setup = Engine::plan(model_, device_, options);
      EXPECT_EQ(setup.host_layers(), 0) << setup.text;
      EXPECT_LE(setup.device_bytes(), options.gpu_budget) << setup.text;
      EXPECT_GE(2 * setup.context, last.context) << setup.text;
      last = setup;
    } catch (const Error&) {
      break;
    }
  }
  EXPECT_EQ(last.chunk_tokens, 128) << last.text;
  EXPECT_LT(last.context, 1024) << last.text;
  // What is refused by default does not fit with one short sequence either.
  options.context = 256;
  options.sequences = 1;
  expect_error(Status::out_of_memory, "smaller quantization",
               [&] { Engine::plan(model_, device_, options); });
}

TEST_F(Setups, SequencesShareAsLargeACacheAsFits) {
  Options options{.context = 1024, .sequences = 64, .device_budget = size_t{1} << 34};
  const engine::Setup ample = Engine::plan(model_, device_, options);
  EXPECT_EQ(ample.cache_tokens, 64 * 1024);
  options.device_budget = ample.device_bytes() - ample.state_bytes / 2;
  const engine::Setup tight = Engine::plan(model_, device_, options);
  EXPECT_TRUE(tight.cache_tokens > 16 * 1024 && tight.cache_tokens < 32 * 1024) << tight.cache_tokens;
  expect_error(Status::out_of_memory, "fewer sequences", [&] { place(options); });
}

TEST_F(Setups, BadOptionsAreNamed) {
  for (const auto& [words, options] : std::initializer_list<std::pair<const char*, Options>>{
           {"context", {.context = -1}},
           {"cache_tokens: expected at least", {.context = 64, .cache_tokens = 63}},
           {"kv_type", {.kv_type = Type::q4_0}},
           {"page_tokens", {.page_tokens = 48}}}) {
    expect_error(Status::invalid_argument, words,
                 [&, &options = options] { Engine::plan(model_, device_, options); });
  }
  model_.state.parts.front().shape.back() = 80;
  expect_error(Status::unsupported, "this model's is 80", [&] { place({.kv_type = Type::q8_0}); });
}

TEST_F(Setups, TheTextSaysWhichDeviceWasPassedOver) {
  device_.facts.passed_over = "cuda:0 is not used (no code)";
  EXPECT_TRUE(Decoder::plan(model_, device_, {})
                  .text.ends_with("a context of 96 tokens; cuda:0 is not used (no code)"));
}

}  // namespace
}  // namespace gatefuse::engine
