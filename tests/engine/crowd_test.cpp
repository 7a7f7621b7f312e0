// Threads submit, fork and cancel at random, in a pool that is too small. Each answer must be the one that
// its request gets alone, and no page may leak.
#include <gtest/gtest.h>

#include <cstdlib>

#include "support/engine_helpers.h"
#include "support/needed_device.h"

namespace gatefuse::engine {
namespace {

constexpr int context = 128;

// A request with as much of its answer as was read.
struct Outcome {
  Request request;
  Update update;
};

class Client {
 public:
  Client(Engine& engine, uint64_t seed) : engine_(engine), random_(seed) {}

  std::vector<Outcome> run(int requests) {
    for (int submitted = 0; submitted < requests || !open_.empty();) {
      if (submitted < requests && open_.size() < 4) {
        Request request = next_request();
        const RequestId id = engine_.submit(request);
        open_.emplace(id, Outcome{std::move(request)});
        ++submitted;
      } else {
        attend(std::next(open_.begin(), below(static_cast<int>(open_.size()))));
      }
    }
    return done_;
  }

 private:
  int below(int count) { return static_cast<int>(random_.below(count)); }
  Ids some_tokens(int count) {
    Ids ids(count);
    for (int32_t& id : ids) id = below(Poisoned::token);
    return ids;
  }

  // A fork or an edit of a text that is under way or has ended, or one that other clients begin alike.
  Ids next_prompt() {
    Ids prompt = text_of(60, below(2));
    std::erase(prompt, Poisoned::token);
    if (below(3) != 0 && !open_.empty()) {
      const Outcome& source = below(2) == 0 && !done_.empty() ? done_.back() : open_.begin()->second;
      prompt = joined(source.request.prompt, ids_of(source.update));
    }
    prompt.resize(
        std::min<size_t>(below(2) == 0 ? prompt.size() : below(static_cast<int>(prompt.size())) + 1, 90));
    std::erase(prompt, Poisoned::token);
    if (below(12) == 0) prompt.push_back(Poisoned::token);
    return joined(prompt, some_tokens(prompt.empty() || below(2) == 0 ? below(20) + 1 : 0));
  }

  Request next_request() {
    Request request{.prompt = next_prompt(), .max_tokens = below(40), .end_tokens = some_tokens(4)};
    const auto length = static_cast<int>(request.prompt.size());
    request.sampling = {.temperature = static_cast<float>(below(3)),
                        .top_k = 20 * below(2),
                        .top_p = 0.9F,
                        .seed = random_.bits()};
    if (below(3) == 0) request.sampling.repetition_penalty = request.sampling.frequency_penalty = 1.5F;
    if (below(3) == 0) request.sampling.biases = {{below(vocabulary), 2}};
    if (below(3) == 0) request.top_log_probabilities = below(3);
    if (below(6) == 0) request.logit_rows = below(length + 1);
    if (below(3) == 0) request.resume_points = {below(length + 1)};
    if (below(3) == 0) request.most_unread = below(6) + 1;
    if (below(5) != 0) return request;
    request.masker = [](std::span<const int32_t> so_far, std::span<uint32_t> mask) {
      std::ranges::fill(mask, 0x11111111U << (so_far.empty() ? 0 : so_far.back() % 4));
    };
    return request;
  }

  void attend(std::map<RequestId, Outcome>::iterator entry) {
    auto& [id, outcome] = *entry;
    Update update = engine_.poll(id, 1e-3, below(8) + 1);
    const bool cancels = update.ending == Ending::none && !update.tokens.empty() && below(40) == 0;
    update.tokens.insert(update.tokens.begin(), outcome.update.tokens.begin(), outcome.update.tokens.end());
    outcome.update = std::move(update);
    if (cancels) engine_.cancel(id);
    if (cancels || outcome.update.ending != Ending::none)
      done_.push_back(std::move(open_.extract(entry).mapped()));
    // One that is cancelled while it waits, or in its prompt.
    if (cancels) engine_.cancel(engine_.submit(next_request()));
  }

  Engine& engine_;
  synthetic::Random random_;
  std::map<RequestId, Outcome> open_;
  std::vector<Outcome> done_;
};

void expect_same(const Update& got, Update alone) {
  if (got.ending == Ending::none) {
    alone.tokens.resize(std::min(alone.tokens.size(), got.tokens.size()));
  } else {
    EXPECT_EQ(got.ending, alone.ending) << got.error << alone.error;
    EXPECT_EQ(got.logits, alone.logits);
  }
  ASSERT_EQ(ids_of(got), ids_of(alone));
  for (size_t index = 0; index < got.tokens.size(); ++index)
    EXPECT_EQ(got.tokens[index].log_probability, alone.tokens[index].log_probability);
}

class Crowd : public testing::TestWithParam<std::tuple<std::string, std::string, Type>> {};

TEST_P(Crowd, EachGetsWhatItGetsAlone) {
  const auto& [name, architecture, kv_type] = GetParam();
  if (name != "remote") NEEDS_DEVICE(name);
  const std::unique_ptr<Device> device =
      name == "remote" ? std::make_unique<RemoteDevice>() : open_device(name);
  const Loaded loaded(architecture);
  const Poisoned poisoned(loaded);
  Options options{.context = context,
                  .sequences = 5,
                  .cache_tokens = context * 3 / 2,
                  .chunk_tokens = 24,
                  .kv_type = kv_type,
                  .arithmetic = invariant,
                  .page_tokens = 16};
  std::array<std::vector<Outcome>, 3> outcomes;
  {
    Engine engine(poisoned.model, *device, options);
    // Fewer for a device that may be in software, and under a sanitizer.
    const bool small = std::getenv("GATEFUSE_TEST_SMALL") != nullptr;  // NOLINT(concurrency-mt-unsafe)
    const int requests = name == "vulkan" ? 6 : small ? 10 : 24;
    // Nobody reads this one while the others run, so that however the threads meet, it must make room.
    Request unread{.prompt = text_of(context - 16, 7), .max_tokens = 8, .most_unread = 1};
    std::erase(unread.prompt, Poisoned::token);
    const RequestId unread_id = engine.submit(unread);
    ASSERT_EQ(engine.wait_for_news(600), std::vector{unread_id});
    std::vector<std::thread> clients;
    clients.reserve(outcomes.size());
    for (size_t seed = 0; seed < outcomes.size(); ++seed)
      clients.emplace_back([&, seed] { outcomes.at(seed) = Client(engine, seed).run(requests); });
    for (std::thread& client : clients) client.join();
    // All pages can still be had.
    Ids longest = text_of(context, 9);
    std::ranges::replace(longest, Poisoned::token, 0);
    EXPECT_EQ(answer(engine, {.prompt = longest}).ending, Ending::context);
    outcomes.front().push_back({unread, finish(engine, unread_id)});
    const Statistics statistics = once_idle(engine);
    EXPECT_EQ(statistics.used_pages, 0);
    EXPECT_GT(statistics.preemptions, 0);
    EXPECT_GT(statistics.cached_tokens, 0);
  }

  options.chunk_tokens = options.page_tokens = 0;
  Engine alone(poisoned.model, *device, options);
  uint64_t group = 0;
  for (std::vector<Outcome>& own : outcomes) {
    for (auto& [request, update] : own) {
      request.cache_group = ++group;
      expect_same(update, answer(alone, request));
    }
  }
}

std::string case_name(const testing::TestParamInfo<Crowd::ParamType>& info) {
  return join_text(std::get<0>(info.param), "_", std::get<1>(info.param), "_", std::get<2>(info.param));
}

INSTANTIATE_TEST_SUITE_P(Engine, Crowd,
                         testing::Combine(testing::Values("cpu", "remote", "cuda"),
                                          testing::Values("gemma3", "qwen35moe", "qwen3moe"),
                                          testing::Values(Type::f16, Type::q8_0)),
                         case_name);
// Its n-grams are looked up by tokens that the host has not seen yet.
INSTANTIATE_TEST_SUITE_P(Lookups, Crowd,
                         testing::Values(std::tuple("remote", "qwen4exp", Type::q8_0),
                                         std::tuple("cuda", "qwen4exp", Type::f16)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Vulkan, Crowd,
                         testing::Values(std::tuple("vulkan", "gemma3", Type::q8_0),
                                         std::tuple("vulkan", "qwen35moe", Type::f16)),
                         case_name);

}  // namespace
}  // namespace gatefuse::engine
