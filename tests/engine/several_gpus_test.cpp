// Whole models whose layers lie on several GPUs.
#include "support/described_device.h"
#include "support/engine_helpers.h"
#include "support/file_helpers.h"
#include "support/needed_device.h"
#include "support/relaying_device.h"
#include "support/tiny_heads.h"

namespace gatefuse::engine {
namespace {

// "mixed" are two that cannot wait for each other.
std::unique_ptr<Device> open_gpus(const std::string& kind, int count) {
  const auto open_one = [&](int index) -> std::unique_ptr<Device> {
    if (kind == "cuda" || kind == "vulkan") return open_device(kind);
    if (kind == "mixed" && index == 1) return std::make_unique<RemoteDevice>();
    return std::make_unique<RelayingDevice>();
  };
  std::unique_ptr<Device> first = open_one(0);
  for (int index = 1; index < count; ++index) first->companions.push_back(open_one(index));
  return first;
}

// Repeats the pair of layers.
TinyLanguageModel with_layers(TinyLanguageModel tiny, uint32_t layers) {
  for (const auto& [name, layout] : std::map(tiny.tensors)) {
    for (uint32_t layer = 2; layer < layers && name.starts_with("blk."); layer += 2)
      tiny.tensors[join_text("blk.", layer + name[4] - '0', name.substr(5))] = layout;
  }
  tiny.set("block_count", layers);
  return tiny;
}

TinyLanguageModel divisible(const std::string& architecture) {
  TinyLanguageModel tiny(architecture);
  if (architecture != "gemma4") return tiny;
  tiny.set("attention.shared_kv_layers", 0U);
  for (const char* name : {".attn_k.weight", ".attn_k_norm.weight"})
    tiny.tensors[join_text("blk.1", name)] = tiny.tensors.at(join_text("blk.0", name));
  return tiny;
}

Logits prompt_and_steps(Decoder& decoder, int sequence = 0) {
  const Ids ids = text_of(24);
  Logits all = feed(decoder, std::span(ids).first(20), sequence);
  for (const int32_t& id : std::span(ids).last(4))
    std::ranges::copy(feed(decoder, {&id, 1}, sequence), std::back_inserter(all));
  return all;
}

class TwoGpus : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (kind_ == "cuda" || kind_ == "vulkan") {
      NEEDS_DEVICE(kind_);
    }
    one_ = open_gpus(kind_, 1);
    two_ = open_gpus(kind_, 2);
  }

  std::string kind_ = std::get<0>(GetParam());
  std::string architecture_ = std::get<1>(GetParam());
  std::unique_ptr<Device> one_;
  std::unique_ptr<Device> two_;
  Options options_{.sequences = 2, .gpu_budget = size_t{1} << 28};
};

class EachArchitecture : public TwoGpus {};

TEST_P(EachArchitecture, GivesTheBitsAndTheStatesOfOneGpu) {
  const Loaded loaded(divisible(architecture_));
  Decoder whole(loaded.model, *one_, options_);
  Decoder shared(loaded.model, *two_, options_);
  ASSERT_EQ(shared.setup().companions.size(), 1);
  EXPECT_LT(shared.setup().placement.device_weight_bytes, whole.setup().placement.device_weight_bytes);
  EXPECT_LT(shared.setup().state_bytes, whole.setup().state_bytes);
  EXPECT_EQ(shared.reads_file(), whole.reads_file());
  EXPECT_TRUE(prompt_and_steps(shared) == prompt_and_steps(whole));
  EXPECT_TRUE(saved(shared) == saved(whole));
  shared.restore(1, saved(whole));
  EXPECT_TRUE(feed(shared, text_of(3), 1) == feed(whole, text_of(3)));
}

class WithDrafts : public TwoGpus {};

// The engine queues a step before it knows the tokens of the one before.
TEST_P(WithDrafts, RequestsGetTheTokensOfOneGpuAndReuseTheirPrefixes) {
  const Loaded loaded(tiny_with_head(architecture_));
  options_.arithmetic = invariant;
  options_.page_tokens = 16;
  Options plain = options_;
  plain.draft = "none";
  Engine whole(loaded.model, *one_, plain);
  options_.draft_tokens = 2;
  for (const Options& options : {plain, options_}) {
    Engine shared(loaded.model, *two_, options);
    ASSERT_EQ(shared.setup().companions.size(), 1);
    const Request first{.prompt = text_of(21), .max_tokens = 6};
    const Request other{.prompt = text_of(5, 8), .max_tokens = 8};
    const RequestId beside = shared.submit(other);
    const Update update = answer(shared, first);
    EXPECT_EQ(ids_of(update), ids_of(answer(whole, first)));
    EXPECT_EQ(update.drafts.drafted_tokens != 0, options.draft != "none");
    EXPECT_EQ(ids_of(finish(shared, beside)), ids_of(answer(whole, other)));
    const Request longer{.prompt = joined(joined(first.prompt, ids_of(update)), text_of(3)), .max_tokens = 4};
    const Update resumed = answer(shared, longer);
    EXPECT_GE(resumed.cached_tokens, 16);
    EXPECT_EQ(ids_of(resumed), ids_of(answer(whole, longer)));
  }
}

std::string name_of(const testing::TestParamInfo<TwoGpus::ParamType>& info) {
  std::string name = std::get<0>(info.param) + "_" + std::get<1>(info.param);
  std::erase(name, '-');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Gpus, EachArchitecture,
                         testing::Combine(testing::Values("relaying", "mixed", "cuda"),
                                          testing::Values("qwen3", "qwen35moe", "qwen4exp", "gemma3",
                                                          "gemma4", "gpt-oss", "granitemoe", "deepseek2",
                                                          "lfm2moe", "olmoe")),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Vulkan, EachArchitecture, testing::Values(std::tuple("vulkan", "qwen35")), name_of);
INSTANTIATE_TEST_SUITE_P(Gpus, WithDrafts,
                         testing::Combine(testing::Values("relaying", "mixed", "cuda"),
                                          testing::Values("qwen35moe", "qwen4exp")),
                         name_of);

class ManyLayers : public testing::Test {
 protected:
  static constexpr size_t megabyte = 1'000'000;

  static std::unique_ptr<DescribedDevice> gpu_with(size_t free) {
    static int index = 0;
    auto gpu = std::make_unique<DescribedDevice>();
    gpu->facts.name = join_text("gpu:", index++);
    gpu->free = free;
    return gpu;
  }

  static int layers_of(const Share& share) { return share.portion->end_layer - share.portion->first_layer; }

  Loaded loaded_{with_layers(TinyLanguageModel("qwen3moe"), 12)};
  // Each layer's state then takes 16.8 MB, and all else little.
  Options long_context_{.context = 1 << 16, .chunk_tokens = 8};
};

TEST_F(ManyLayers, AreSharedByFreeMemoryWithTheirState) {
  const auto device = gpu_with(110 * megabyte);
  expect_error(Status::out_of_memory, "smaller context",
               [&] { Decoder::plan(loaded_.model, *device, long_context_); });
  for (const size_t free : {180 * megabyte, size_t{0}, 110 * megabyte})
    device->companions.push_back(gpu_with(free));
  const engine::Setup setup = Decoder::plan(loaded_.model, *device, long_context_);
  ASSERT_EQ(setup.companions.size(), 2);
  EXPECT_EQ(std::tuple(layers_of(setup.companions[0]), layers_of(setup.companions[1]), layers_of(setup)),
            std::tuple(6, 3, 3));
  EXPECT_EQ(setup.cache_slots() + setup.host_layers(), 0);
  for (const Share* share : setup.shares()) EXPECT_LE(share->device_bytes(), share->budget);
  EXPECT_NE(setup.text.find(": layers 6 to 8, with "), std::string::npos) << setup.text;
}

TEST_F(ManyLayers, AGpuThatIsNamedTwiceHasItsMemoryOnce) {
  DescribedDevice device;
  device.companions.push_back(std::make_unique<DescribedDevice>());
  const engine::Setup setup = Decoder::plan(loaded_.model, device, {});
  EXPECT_LT(setup.budget + setup.companions.at(0).budget, device.free);
}

TEST_F(ManyLayers, FurtherGpusAreOpenedOnlyIfOneIsNotEnough) {
  int openings = 0;
  long_context_.further_gpus = [&] {
    ++openings;
    return Gpus{gpu_with(200 * megabyte)};
  };
  const engine::Setup alone = Decoder::plan(loaded_.model, *gpu_with(400 * megabyte), long_context_);
  EXPECT_EQ(openings + alone.companions.size(), 0);
  EXPECT_EQ(Decoder::plan(loaded_.model, *gpu_with(200 * megabyte), long_context_).companions.size(), 1);
  // Alone it would need a cache of experts.
  long_context_.gpu_budget = alone.device_bytes() - 1;
  const engine::Setup shared = Decoder::plan(loaded_.model, *gpu_with(400 * megabyte), long_context_);
  EXPECT_EQ(std::tuple(shared.companions.size(), shared.cache_slots()), std::tuple(1, 0));
}

TEST_F(ManyLayers, EachOfThreeGpusAllocatesWhatWasPlannedAndTheCpuTakesTheFirstExperts) {
  const Options options{.host_layers = 7, .threads = 1, .arithmetic = invariant};
  RelayingDevice one;
  Decoder whole(loaded_.model, one, options);
  const std::unique_ptr<Device> three = open_gpus("relaying", 3);
  Decoder shared(loaded_.model, *three, options);
  ASSERT_EQ(shared.setup().companions.size(), 2);
  EXPECT_EQ(shared.setup().host_layers(), 7);
  for (const Share* share : shared.setup().shares()) {
    EXPECT_EQ(dynamic_cast<RelayingDevice&>(share->companion ? *share->companion : *three).allocated,
              share->device_bytes());
  }
  EXPECT_TRUE(prompt_and_steps(shared) == prompt_and_steps(whole));
}

TEST_F(ManyLayers, AfterAnyGpuHasFailedTheNextStepsAreRight) {
  const std::unique_ptr<Device> two = open_gpus("relaying", 2);
  Decoder shared(loaded_.model, *two, {});
  const Logits expected = feed(shared, text_of(2));
  for (Device* gpu : {two.get(), two->companions.front().get()}) {
    for (int call = 0; call < 8; ++call) {
      dynamic_cast<RelayingDevice*>(gpu)->calls_left = call;
      expect_error(Status::device_error, "lost", [&] { feed(shared, text_of(2, 7)); });
      ASSERT_TRUE(feed(shared, text_of(2)) == expected) << call;
    }
  }
}

TEST(SeveralGpus, LayersThatReadOneCacheStayTogether) {
  const std::unique_ptr<Device> two = open_gpus("relaying", 2);
  EXPECT_TRUE(Decoder::plan(Loaded("gemma4").model, *two, {}).companions.empty());
  // The assistant reads the caches of both layers.
  const Loaded model(tiny_gemma4());
  const std::vector<std::byte> assistant = tiny_gemma4(true).seeded().to_bytes();
  EXPECT_EQ(Engine::plan(model.model, *two, {}).companions.size(), 1);
  EXPECT_TRUE(
      Engine::plan(model.model, *two, {.draft_file = std::make_shared<gguf::File>(assistant, "assistant")})
          .companions.empty());
}

TEST(SeveralGpus, AreNamedInAList) {
  for (const char* names : {"cpu,cpu", ",", "auto,auto"})
    expect_error(Status::invalid_argument, "a list of GPUs", [&] { open_device(names); });
  EXPECT_TRUE(open_further_gpus(*open_device("cpu")).empty());
  NEEDS_DEVICE("vulkan");
  EXPECT_EQ(open_device("vulkan,vulkan:0")->companions.size(), 1);
}

}  // namespace
}  // namespace gatefuse::engine
