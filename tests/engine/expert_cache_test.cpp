// Whole models with an expert cache of a few experts.
#include <gtest/gtest.h>

#include "support/engine_helpers.h"
#include "support/file_helpers.h"
#include "support/needed_device.h"
#include "support/relaying_device.h"

namespace gatefuse::engine {
namespace {

constexpr int context = 256;
constexpr int sequences = 3;
constexpr size_t fewest_slots = 1;  // as the cache's bytes
constexpr Arithmetic exact{Precision::exact};

// With more experts and four layers, whose experts differ in their sizes, and in what else they have.
TinyLanguageModel with_many_experts(const std::string& architecture) {
  constexpr int64_t experts = 24;
  TinyLanguageModel tiny(architecture);
  tiny.set("expert_count", uint32_t{experts});
  if (architecture == "qwen3moe") {
    tiny.set("block_count", 4U);
    for (const auto& [name, layout] : std::map(tiny.tensors)) {
      if (name.starts_with("blk."))
        tiny.tensors[join_text("blk.", name[4] - '0' + 2, name.substr(5))] = layout;
    }
    tiny.merge_banks();
    tiny.tensors["blk.2.ffn_down_exps.scale"] = {Type::f32, {TinyModel::experts}};
  }
  for (auto& [name, layout] : tiny.tensors) {
    if (!is_float(layout.type)) layout.type = name == "blk.1.ffn_down_exps.weight" ? Type::f16 : Type::q8_0;
    if (layout.shape[0] == TinyModel::experts) layout.shape[0] = experts;
  }
  return tiny;
}

size_t bytes_of_experts(const models::Model& model) {
  return weights::lay_out_cache(model.weights, 0, model.weights.feed_forwards.size(), 0, SIZE_MAX).file_bytes;
}

// Steps of one token, of a few and of prompts, over several sequences. Gives all logits that they ask for.
Logits run_script(Decoder& decoder, uint64_t seed, int steps) {
  synthetic::Random random(seed);
  Logits all;
  for (int sequence = 0; sequence < sequences; ++sequence) decoder.truncate(sequence, 0);
  for (int step = 0; step < steps; ++step) {
    std::vector<Ids> texts;
    std::vector<Logits> logits;
    std::vector<Feed> feeds;
    for (int sequence = 0, count = step % 2 == 0 ? 1 : sequences; sequence < count; ++sequence) {
      const int tokens = step % 5 == 0 ? 35 : step % 5 == 2 ? 1 + static_cast<int>(random.below(5)) : 1;
      const int rows = step % 10 == 0 ? tokens : static_cast<int>(random.below(4) != 0);
      feeds.push_back({sequence, texts.emplace_back(text_of(tokens, random.bits())), rows,
                       logits.emplace_back(rows * vocabulary).data()});
    }
    decoder.step(feeds);
    for (const Logits& some : logits) all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

Options options_of(Arithmetic arithmetic, size_t cache_bytes = 0) {
  return {.context = context,
          .sequences = sequences,
          .threads = 2,
          .arithmetic = arithmetic,
          .expert_cache_bytes = cache_bytes};
}

std::unique_ptr<Device> open_gpu(const std::string& kind) {
  if (kind == "queued") return std::make_unique<RemoteDevice>();
  if (kind == "cuda" || kind == "vulkan") return open_device(kind);
  auto device = std::make_unique<RelayingDevice>();
  device->hurries_copies = kind == "hurried";
  if (kind == "unpinned") device->pins_left = 1;
  return device;
}

class CachedModels : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (is_real_) {
      NEEDS_DEVICE(kind_);
    }
    device_ = open_gpu(kind_);
  }

  std::string kind_ = std::get<0>(GetParam());
  bool is_real_ = kind_ == "cuda" || kind_ == "vulkan";
  int steps_ = kind_ == "vulkan" ? 7 : 16;
  // A GPU rounds activations to 11 bits, and the CPU does not.
  double tolerance_ = is_real_ ? 1e-2 : 1e-4;
  Loaded loaded_{with_many_experts(std::get<1>(GetParam()))};
  size_t all_bytes_ = bytes_of_experts(loaded_.model);
  std::unique_ptr<Device> device_;
};

TEST_P(CachedModels, LogitsMatchWhateverTheCacheHolds) {
  Decoder whole(loaded_.model, *device_, options_of(exact));
  const std::array expected{run_script(whole, 0, steps_), run_script(whole, 1, steps_)};
  for (const size_t bytes : {fewest_slots, all_bytes_ / 3, all_bytes_ * 3 / 4}) {
    Decoder cached(loaded_.model, *device_, options_of(exact, bytes));
    for (const int seed : {0, 1})
      EXPECT_LT(typical_error(run_script(cached, seed, steps_), expected[seed]), tolerance_) << bytes;
    const weights::CacheCounts counts = cached.runner().expert_counts();
    EXPECT_GT(counts.copied, 0);
    EXPECT_GT(bytes == fewest_slots ? counts.computed : counts.hits, 0);
  }
}

TEST_P(CachedModels, AFastPromptIsAboutAsCloseAsOnTheCpu) {
  Decoder whole(loaded_.model, *device_, options_of(exact));
  Decoder cached(loaded_.model, *device_, options_of({}, fewest_slots));
  const std::unique_ptr<Device> cpu = open_device("cpu", {1});
  Decoder on_cpu(loaded_.model, *cpu, options_of({}));
  const Ids ids = text_of(40);
  const Logits expected = feed(whole, ids);
  EXPECT_LT(typical_error(feed(cached, ids), expected), 1.5 * typical_error(feed(on_cpu, ids), expected));
  EXPECT_GT(cached.runner().expert_counts().computed, 0);
}

TEST_P(CachedModels, InvariantBitsAreThoseWithoutACache) {
  Decoder whole(loaded_.model, *device_, options_of(invariant));
  const Logits expected = run_script(whole, 2, steps_);
  for (const size_t bytes : {fewest_slots, all_bytes_ / 3, all_bytes_ * 3 / 4}) {
    Decoder cached(loaded_.model, *device_, options_of(invariant, bytes));
    for (int round = 0; round < 2; ++round) EXPECT_TRUE(run_script(cached, 2, steps_) == expected) << bytes;
    EXPECT_EQ(cached.runner().expert_counts().computed, 0);
  }
}

TEST_P(CachedModels, TwoGpusShareTheLayersWithACacheEach) {
  Decoder whole(loaded_.model, *device_, options_of(invariant));
  const Logits expected = run_script(whole, 3, steps_);
  device_->companions.push_back(open_gpu(kind_));
  Options options = options_of(invariant, all_bytes_ / 4);
  Decoder cached(loaded_.model, *device_, options);
  // The second layer of Gemma 4 reads the cache of the first.
  ASSERT_EQ(cached.setup().shares().size(), std::get<1>(GetParam()) == "gemma4" ? 1 : 2);
  for (const Share* share : cached.setup().shares()) ASSERT_TRUE(share->placement.cache);
  EXPECT_TRUE(run_script(cached, 3, steps_) == expected);
  options.arithmetic = exact;
  Decoder helped(loaded_.model, *device_, options);
  EXPECT_LT(typical_error(run_script(helped, 3, steps_), expected), tolerance_);
}

TEST_P(CachedModels, RequestsAtOnceGetTheTokensThatTheyGetAlone) {
  Engine whole(loaded_.model, *device_, options_of(invariant));
  std::vector<Request> requests;
  std::vector<Ids> expected;
  for (const int tokens : {3, 40, 9, 1}) {
    requests.push_back({.prompt = text_of(tokens, tokens), .max_tokens = 6});
    expected.push_back(ids_of(answer(whole, requests.back())));
  }
  const std::unique_ptr<Device> other = open_gpu(kind_);
  Engine cached(loaded_.model, *other, options_of(invariant, all_bytes_ / 2));
  std::vector<RequestId> ids;
  ids.reserve(requests.size());
  for (const Request& request : requests) ids.push_back(cached.submit(request));
  for (size_t index = 0; index < ids.size(); ++index)
    EXPECT_EQ(ids_of(finish(cached, ids[index])), expected[index]);
  const Statistics statistics = once_idle(cached);
  EXPECT_GT(statistics.expert_hits, 0);
  EXPECT_GT(statistics.experts_copied, 0);
}

std::string name_of(const testing::TestParamInfo<CachedModels::ParamType>& info) {
  std::string name = std::get<0>(info.param) + "_" + std::get<1>(info.param);
  std::erase(name, '-');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Devices, CachedModels,
                         testing::Combine(testing::Values("queued", "relaying", "hurried", "unpinned",
                                                          "vulkan", "cuda"),
                                          testing::Values("qwen3moe")),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Architectures, CachedModels,
                         testing::Combine(testing::Values("relaying", "cuda"),
                                          testing::Values("qwen35moe", "gpt-oss", "granitemoe", "gemma4",
                                                          "qwen4exp")),
                         name_of);

class CacheFaults : public testing::Test {
 protected:
  static constexpr int steps = 4;

  Logits expected() {
    RemoteDevice remote;
    Decoder whole(loaded_.model, remote, options_of(invariant));
    return run_script(whole, 0, steps);
  }

  Loaded loaded_{with_many_experts("qwen3moe")};
  Options options_ = options_of(invariant, bytes_of_experts(loaded_.model) / 2);
  Logits expected_ = expected();
  RelayingDevice device_;
};

TEST_F(CacheFaults, MemoryThatCannotBePinnedIsSaidAndLetGo) {
  EXPECT_EQ(Decoder(loaded_.model, device_, options_).setup().text.find("not pinned"), std::string::npos);
  EXPECT_EQ(device_.pinned, 0);
  device_.pins_left = 2;
  const Decoder decoder(loaded_.model, device_, options_);
  EXPECT_NE(decoder.setup().text.find("not pinned"), std::string::npos);
  EXPECT_EQ(device_.pinned, 0);
}

TEST_F(CacheFaults, EachAllocationMayFail) {
  device_.pins_left = 0;
  const Decoder loads(loaded_.model, device_, options_);
  const int allocations = INT32_MAX - device_.allocations_left;
  for (int allocation = 0; allocation < allocations; ++allocation) {
    RelayingDevice full;
    full.pins_left = 0;
    full.allocations_left = allocation;
    expect_error(Status::out_of_memory, "full",
                 [&] { const Decoder decoder(loaded_.model, full, options_); });
  }
}

// The table must not go on naming experts that never arrived.
TEST_F(CacheFaults, AfterAFailedCallTheNextStepsAreRight) {
  Decoder decoder(loaded_.model, device_, options_);
  run_script(decoder, 0, steps);
  for (int call = 0; call < 60; call += 1 + call / 20) {
    device_.calls_left = call;
    expect_error(Status::device_error, "lost", [&] { run_script(decoder, 1, steps); });
    ASSERT_TRUE(run_script(decoder, 0, steps) == expected_) << call;
  }
}

TEST_F(CacheFaults, AStepFailsIfTheGpuGivesUpOrTheHostCannotAnswer) {
  Decoder decoder(loaded_.model, device_, options_);
  for (int question = 0; question < 6; ++question) {
    device_.answers_left = question;
    expect_error(Status::device_error, "waited too long", [&] { run_script(decoder, 1, steps); });
    ASSERT_TRUE(run_script(decoder, 0, steps) == expected_) << question;
    device_.questions_left = question;
    expect_error(Status::device_error, "does not have", [&] { run_script(decoder, 1, steps); });
    ASSERT_TRUE(run_script(decoder, 0, steps) == expected_) << question;
  }
}

TEST_F(CacheFaults, OnlyOneStepFailsIfTwoGpusGiveUp) {
  auto& second =
      static_cast<RelayingDevice&>(*device_.companions.emplace_back(std::make_unique<RelayingDevice>()));
  Decoder decoder(loaded_.model, device_, options_);
  const Ids token{1};
  const Feed feed{0, token};
  device_.answers_left = second.answers_left = 0;
  expect_error(Status::device_error, "waited too long", [&] { decoder.step({&feed, 1}); });
  EXPECT_TRUE(run_script(decoder, 0, steps) == expected_);
}

TEST_F(CacheFaults, AnEngineFailsItsRequestAndGoesOn) {
  const Request request{.prompt = text_of(3), .max_tokens = 8};
  device_.answers_left = 9;
  Engine engine(loaded_.model, device_, options_);
  const Update failed = answer(engine, request);
  EXPECT_EQ(failed.ending, Ending::failed);
  RemoteDevice remote;
  Engine whole(loaded_.model, remote, options_of(invariant));
  const Ids right = ids_of(answer(whole, request));
  const Ids before = ids_of(failed);
  EXPECT_EQ(before, Ids(right.begin(), right.begin() + std::ssize(before)));
  EXPECT_EQ(ids_of(answer(engine, request)), right);
}

// CUDA refuses to pin memory a second time.
TEST(CachedSteps, AreRightIfTheDriverRefusesToPin) {
  NEEDS_DEVICE("cuda");
  const Loaded loaded(with_many_experts("qwen3moe"));
  const std::unique_ptr<Device> device = open_device("cuda");
  const Options options = options_of(invariant, bytes_of_experts(loaded.model) / 3);
  Decoder pinned(loaded.model, *device, options);
  Decoder staged(loaded.model, *device, options);
  EXPECT_EQ(pinned.setup().text.find("not pinned"), std::string::npos);
  EXPECT_NE(staged.setup().text.find("not pinned"), std::string::npos);
  EXPECT_TRUE(run_script(staged, 0, 8) == run_script(pinned, 0, 8));
}

TEST(CachedSteps, StayInOneRecording) {
  const Loaded loaded(with_many_experts("qwen3moe"));
  RelayingDevice device;
  Decoder decoder(loaded.model, device, options_of(exact, bytes_of_experts(loaded.model) / 2));
  EXPECT_EQ(device.allocated, decoder.setup().device_bytes());
  for (int step = 0; step < 3; ++step) feed(decoder, text_of(1));
  EXPECT_EQ(device.questions, 3 * loaded.model.layers);
  EXPECT_EQ(decoder.runner().replayed_steps(), 2);
}

}  // namespace
}  // namespace gatefuse::engine
