// Whoever drafts, and however well, an answer is the one that its request gets without drafts.
#include <gtest/gtest.h>

#include <cstdlib>

#include "support/engine_helpers.h"
#include "support/needed_device.h"
#include "support/tiny_heads.h"

namespace gatefuse::engine {
namespace {

constexpr int context = 96;

// Knows the answer, and is right with this chance. It always claims to be sure.
class Oracle final : public Drafter {
 public:
  Oracle(Ids text, double rightness) : text_(std::move(text)), rightness_(rightness) {}

  Draft propose(std::span<const int32_t> text, int most) override {
    Draft draft;
    for (size_t place = text.size(); draft.size() < std::min(most, 6); ++place) {
      const int32_t right = place < text_.size() ? text_[place] : 0;
      const bool is_right = static_cast<double>(random_.below(100)) < 100 * rightness_;
      draft.tokens.push_back(is_right ? right : (right + 1) % Poisoned::token);
      draft.chances.push_back(1);
    }
    return draft;
  }

 private:
  Ids text_;
  double rightness_;
  synthetic::Random random_{5};
};

// Biases leave few tokens likely, so that heads and lookup are often right too.
Request random_request(synthetic::Random& random) {
  const auto below = [&](int count) { return static_cast<int>(random.below(count)); };
  Request request{.prompt = text_of(1 + below(50), random.bits()), .max_tokens = 2 + below(40)};
  if (below(6) == 0) request = {.prompt = text_of(context - 20, random.bits())};
  request.sampling = {.temperature = 0.7F * static_cast<float>(below(3)),
                      .top_k = 2 * below(2),
                      .top_p = below(2) == 0 ? 0.8F : 1,
                      .seed = random.bits()};
  for (int token = 0; token < 4; ++token)
    request.sampling.biases.push_back({token, token < 3 ? 12.0F : 10.0F});
  if (below(2) == 0) request.sampling.repetition_penalty = 1.2F;
  if (below(2) == 0) request.sampling.presence_penalty = request.sampling.frequency_penalty = 0.3F;
  if (below(3) == 0) request.end_tokens = {3};
  if (below(2) == 0) request.top_log_probabilities = below(4);
  if (below(5) == 0) request.most_unread = 1 + below(6);
  if (below(3) != 0) return request;
  request.masker = [](std::span<const int32_t> so_far, std::span<uint32_t> mask) {
    std::ranges::fill(mask, ~(1U << (so_far.size() + (so_far.empty() ? 0 : so_far.back())) % 4));
  };
  return request;
}

void expect_same(const Update& got, const Update& plain) {
  ASSERT_EQ(got.ending, plain.ending) << got.error << plain.error;
  ASSERT_EQ(ids_of(got), ids_of(plain));
  EXPECT_EQ(got.drafts.rounds + got.drafts.accepted_tokens, plain.drafts.rounds);
  for (size_t index = 0; index < got.tokens.size(); ++index) {
    const Token& token = got.tokens[index];
    EXPECT_EQ(token.log_probability, plain.tokens[index].log_probability);
    ASSERT_EQ(token.likeliest.size(), plain.tokens[index].likeliest.size());
    for (size_t rank = 0; rank < token.likeliest.size(); ++rank)
      EXPECT_EQ(token.likeliest[rank].id, plain.tokens[index].likeliest[rank].id);
  }
}

std::shared_ptr<const gguf::File> file_of(const Loaded& loaded) {
  return {std::shared_ptr<void>(), &loaded.file};
}

class Drafts : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (name() != "remote") NEEDS_DEVICE(name());
    device_ = name() == "remote" ? std::make_unique<RemoteDevice>() : open_device(name(), {1});
    // Fewer for a device that may be in software, and under a sanitizer.
    const bool small =
        name() == "vulkan" || std::getenv("GATEFUSE_TEST_SMALL") != nullptr;  // NOLINT(concurrency-mt-unsafe)
    Options plain = options_;
    plain.draft = "none";
    Engine engine(loaded_.model, *device_, plain);
    synthetic::Random random(11);
    // Each second request goes on from the one before, and so from the state that its rounds have left.
    for (uint64_t index = 0; index < (small ? 4 : 14); ++index) {
      Request request = random_request(random);
      if (index % 2 != 0) {
        request.prompt = joined(requests_.back().prompt, ids_of(expected_.back()));
        request.prompt.resize(std::min<size_t>(request.prompt.size() + 2, context - 9), 5);
      }
      requests_.push_back(request);
      request.cache_group = index;
      expected_.push_back(answer(engine, request));
    }
    ASSERT_EQ(engine.statistics().drafts.drafted_tokens, 0);
  }

  static const std::string& name() { return std::get<0>(GetParam()); }
  static const std::string& architecture() { return std::get<1>(GetParam()); }
  static bool has_head() { return architecture() != "gemma3" && architecture() != "lfm2moe"; }

  static TinyLanguageModel tiny() {
    if (architecture() == "gemma4") return tiny_gemma4();
    return has_head() ? tiny_with_head(architecture()) : TinyLanguageModel(architecture());
  }

  // One after the other, and then all at once in a pool that is too small.
  DraftCounts expect_same_answers(std::optional<double> rightness = {}) {
    Engine engine(loaded_.model, *device_, options_);
    const auto submit = [&](size_t index, uint64_t group) {
      Request request = requests_[index];
      request.cache_group = group;
      if (rightness)
        request.drafter =
            std::make_shared<Oracle>(joined(request.prompt, ids_of(expected_[index])), *rightness);
      return engine.submit(request);
    };
    for (size_t index = 0; index < requests_.size(); ++index)
      expect_same(finish(engine, submit(index, 0)), expected_[index]);
    std::vector<RequestId> ids;
    ids.reserve(requests_.size());
    for (size_t index = 0; index < requests_.size(); ++index) ids.push_back(submit(index, 1));
    for (size_t index = 0; index < ids.size(); ++index)
      expect_same(finish(engine, ids[index]), expected_[index]);
    const Statistics statistics = once_idle(engine);
    EXPECT_EQ(statistics.used_pages, 0);
    return statistics.drafts;
  }

  static void expect_some_right(const DraftCounts& counts) {
    EXPECT_GT(counts.accepted_tokens, 0);
    EXPECT_LT(counts.accepted_tokens, counts.drafted_tokens);
  }

  Loaded loaded_{tiny()};
  std::unique_ptr<Device> device_;
  Options options_{.context = context,
                   .sequences = 4,
                   .cache_tokens = 2 * context,
                   .chunk_tokens = 24,
                   .arithmetic = invariant,
                   .page_tokens = 16};
  std::vector<Request> requests_;
  std::vector<Update> expected_;
};

TEST_P(Drafts, RightWrongOrRandom) {
  const DraftCounts right = expect_same_answers(1);
  EXPECT_GT(right.accepted_tokens, right.rounds / 2);

  const DraftCounts wrong = expect_same_answers(0);
  EXPECT_GT(wrong.drafted_tokens, 10);
  EXPECT_EQ(wrong.accepted_tokens, 0);
  expect_some_right(expect_same_answers(0.6));
}

TEST_P(Drafts, OfLookupAndTheHead) {
  // The default finds little that pays in so small a model.
  expect_same_answers();
  options_.draft_tokens = 5;
  expect_some_right(expect_same_answers());
  options_.draft = has_head() ? "head" : "lookup";
  options_.draft_tokens = 3;
  expect_some_right(expect_same_answers());
}

TEST_P(Drafts, WithACacheOfAFewExperts) {
  options_.expert_cache_bytes = 30'000;
  options_.draft_tokens = 3;
  ASSERT_EQ(Engine::plan(loaded_.model, *device_, options_).cache_slots() != 0,
            !device_->info().host_memory && architecture() != "gemma3");
  expect_some_right(expect_same_answers());
}

TEST_P(Drafts, OfAnotherModel) {
  const Loaded other(architecture() == "gemma3" ? "qwen35" : "gemma3");
  options_.draft_file = file_of(other);
  options_.draft_tokens = 2;
  expect_some_right(expect_same_answers());
}

// So a chain has the right state, positions and noise, also after a round that took none of it back.
TEST_P(Drafts, OfTheModelItselfAreAllRight) {
  options_.draft = "head";  // which keeps lookup out
  options_.draft_file = file_of(loaded_);
  options_.draft_tokens = 4;
  Engine engine(loaded_.model, *device_, options_);
  // The prompt's last token draws one, and the next step one more and the first chain.
  const Update update = answer(engine, {.prompt = text_of(40),
                                        .max_tokens = 2 + 6 * 5,
                                        .sampling = {.temperature = 1, .top_k = 50, .seed = 9}});
  EXPECT_EQ(update.drafts.rounds, 2 + 6);
  EXPECT_EQ(update.drafts.drafted_tokens, 6 * 4);
  EXPECT_EQ(update.drafts.accepted_tokens, 6 * 4);
}

std::string case_name(const testing::TestParamInfo<Drafts::ParamType>& info) {
  return join_text(std::get<0>(info.param), "_", std::get<1>(info.param));
}

INSTANTIATE_TEST_SUITE_P(Engine, Drafts,
                         testing::Combine(testing::Values("remote", "cuda"),
                                          testing::Values("qwen35moe", "glm4moe", "deepseek2", "qwen4exp",
                                                          "gemma3", "lfm2moe")),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Others, Drafts, testing::Values(std::tuple("cpu", "qwen35")), case_name);

// For a device that may be in software.
class FewDrafts : public Drafts {};

TEST_P(FewDrafts, OfLookupAndTheHead) {
  options_.draft_tokens = 3;
  expect_some_right(expect_same_answers());
}

INSTANTIATE_TEST_SUITE_P(Vulkan, FewDrafts, testing::Values(std::tuple("vulkan", "qwen35moe")), case_name);

class AssistedDrafts : public Drafts {};

TEST_P(AssistedDrafts, OfGemma4) {
  const std::vector<std::byte> assistant = tiny_gemma4(true).seeded().to_bytes();
  options_.draft_file = std::make_shared<gguf::File>(assistant, "assistant");
  options_.draft_tokens = 3;
  expect_some_right(expect_same_answers());
}

INSTANTIATE_TEST_SUITE_P(Engine, AssistedDrafts,
                         testing::Combine(testing::Values("remote", "cuda"), testing::Values("gemma4")),
                         case_name);

class OneEngine : public testing::Test {
 protected:
  static constexpr int layers = 16;

  Loaded loaded_{deepened(tiny_with_head("qwen35moe"), layers)};
  RemoteDevice device_;
  Options options_{.context = 512, .sequences = 48, .arithmetic = invariant};
};

TEST_F(OneEngine, AMaskerSeesEachAnswerOnceAndInOrder) {
  Engine engine(loaded_.model, device_, options_);
  std::vector<Ids> seen;
  Request request{.prompt = text_of(9), .max_tokens = 30, .masker = [&](auto so_far, auto mask) {
                    seen.emplace_back(so_far.begin(), so_far.end());
                    std::ranges::fill(mask, ~0U);
                  }};
  const Ids ids = ids_of(answer(engine, request));
  seen.clear();
  request.drafter = std::make_shared<Oracle>(joined(request.prompt, ids), 0.7);
  EXPECT_GT(answer(engine, request).drafts.accepted_tokens, 5);
  ASSERT_EQ(seen.size(), ids.size());
  for (size_t count = 0; count < ids.size(); ++count)
    EXPECT_EQ(seen[count], Ids(ids.begin(), ids.begin() + count));
}

TEST_F(OneEngine, AWrongDraftThatIsNaNSpoilsNothing) {
  struct Poisoner final : Drafter {
    Draft propose(std::span<const int32_t> /*text*/, int most) override {
      return {std::vector(std::min(most, 2), 1.0), Ids(std::min(most, 2), Poisoned::token)};
    }
  };
  const Poisoned poisoned(loaded_);
  Engine engine(poisoned.model, device_, options_);
  Request request{
      .prompt = {1, 2, 3}, .max_tokens = 20, .sampling = {.biases = {{Poisoned::token, -INFINITY}}}};
  const Update plain = answer(engine, request);
  request.drafter = std::make_shared<Poisoner>();
  request.cache_group = 1;
  const Update update = answer(engine, request);
  EXPECT_GT(update.drafts.drafted_tokens, 0);
  EXPECT_EQ(update.ending, Ending::max_tokens) << update.error;
  EXPECT_EQ(ids_of(update), ids_of(plain));
}

TEST_F(OneEngine, AHeadThatIsNeverRightSoonDraftsNothing) {
  Engine engine(loaded_.model, device_, options_);
  device_.blocks = 0;
  const Update update = answer(
      engine,
      {.prompt = text_of(9), .max_tokens = 300, .sampling = {.temperature = 0.3F, .repetition_penalty = 50}});
  EXPECT_LE(update.drafts.drafted_tokens, 3);
  // The head's experts run only for a trial.
  EXPECT_GT(device_.blocks, layers * 300 + 5);
  EXPECT_LT(device_.blocks, layers * 300 + 20);
}

TEST_F(OneEngine, ChainsGrowWhileTheyAreRight) {
  options_.draft = "head";
  Engine engine(loaded_.model, device_, options_);
  const Update update =
      answer(engine, {.prompt = text_of(9), .max_tokens = 100, .sampling = {.biases = {{7, 100}}}});
  EXPECT_GT(update.drafts.accepted_tokens, 2 * update.drafts.rounds);
}

TEST_F(OneEngine, ACrowdGetsNoDrafts) {
  options_.cache_tokens = 48 * 512;
  Engine engine(loaded_.model, device_, options_);
  // The first holds the engine's thread until all are there, and they all end in the same step.
  std::atomic<bool> are_there = false;
  const RequestId holder = engine.submit({.prompt = {1}, .max_tokens = 1, .masker = [&](auto, auto mask) {
                                            are_there.wait(false);
                                            mask[0] = 1;
                                          }});
  while (engine.statistics().running == 0) std::this_thread::yield();
  std::vector<RequestId> ids(40);
  for (RequestId& id : ids)
    id = engine.submit({.prompt = Ids(20, 7), .max_tokens = 20, .sampling = {.biases = {{7, 100}}}});
  are_there = true;
  are_there.notify_all();
  finish(engine, holder);
  for (const RequestId id : ids) EXPECT_EQ(finish(engine, id).drafts.drafted_tokens, 0);
}

}  // namespace
}  // namespace gatefuse::engine
