// The scheduler through the C API.
#include <cmath>
#include <map>
#include <numeric>
#include <thread>
#include <utility>

#include "gatefuse/engine.h"
#include "gatefuse/gatefuse.hpp"
#include "support/file_helpers.h"
#include "support/tiny_language_model.h"

namespace gatefuse {
namespace {

using Ids = std::vector<int32_t>;
constexpr int vocabulary = TinyLanguageModel::vocabulary;
constexpr int context = 400;

// Programs that were built against the first release depend on these.
static_assert(offsetof(gf_model_options, kv_type) == 56 && offsetof(gf_model_info, cache_tokens) == 56);

void expect_status(gf_status got, gf_status expected, const std::string& words) {
  EXPECT_EQ(got, expected) << words;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, gf_last_error());
}

Ids text_of(int count, int first = 0) {
  Ids ids(count);
  for (int32_t& id : ids) id = 7 * first++ % vocabulary;
  return ids;
}

gf_request request_for(const Ids& prompt, int max_tokens) {
  return {sizeof(gf_request), static_cast<int32_t>(prompt.size()), prompt.data(), max_tokens};
}

struct Answer {
  std::vector<gf_token> tokens;
  gf_update update = GF_INIT(gf_update);  // the last one

  Ids ids() const {
    Ids own(tokens.size());
    std::ranges::transform(tokens, own.begin(), &gf_token::id);
    return own;
  }
};

class CEngine : public testing::Test {
 protected:
  CEngine() {
    TinyLanguageModel tiny("qwen3moe");
    tiny.set("context_length", uint32_t{context});
    tiny.seeded().write(scratch_ / "model.gguf");
    options_.sequences = 4;
    options_.precision = GF_PRECISION_EXACT;
    options_.batch_invariant = 1;
    gf::check(open(options_));
  }
  void TearDown() override { gf_engine_close(engine_); }

  // The file and the device are closed at once.
  gf_status open(const gf_model_options& options) {
    gf_engine_close(engine_);
    return gf_engine_open(gf::Gguf(scratch_ / "model.gguf").get(), gf::Device("cpu").get(), &options,
                          &engine_);
  }

  gf_request_id submit(const gf_request& request) {
    gf_request_id id = 0;
    gf::check(gf_engine_submit(engine_, &request, &id));
    return id;
  }
  gf_status refusal(const gf_request& request) {
    gf_request_id id = 1;
    const gf_status status = gf_engine_submit(engine_, &request, &id);
    EXPECT_EQ(id, 0);
    return status;
  }
  // With less room than an answer needs.
  void poll(gf_request_id id, double seconds, Answer& answer) {
    std::array<gf_token, 3> tokens;
    gf::check(gf_engine_poll(engine_, id, seconds, tokens.data(), tokens.size(), &answer.update));
    answer.tokens.insert(answer.tokens.end(), tokens.begin(), tokens.begin() + answer.update.count);
  }
  Answer finish(gf_request_id id) {
    Answer answer;
    while (answer.update.ending == GF_ENDING_NONE) poll(id, INFINITY, answer);
    return answer;
  }
  Answer generate(const gf_request& request) { return finish(submit(request)); }

  gf_model_info info() {
    auto info = GF_INIT(gf_model_info);
    gf::check(gf_engine_describe(engine_, &info));
    return info;
  }
  gf_statistics statistics() {
    auto statistics = GF_INIT(gf_statistics);
    gf::check(gf_engine_statistics(engine_, &statistics));
    return statistics;
  }

  Scratch scratch_;
  gf_model_options options_ = GF_INIT(gf_model_options);
  gf_engine* engine_ = nullptr;
  const Ids prompt_ = text_of(5);
};

TEST_F(CEngine, TakesTheOptionsOfAModel) {
  const gf_model_info first = info();
  EXPECT_EQ(std::tuple(first.vocabulary, first.layers, first.context, first.sequences, first.kv_type),
            std::tuple(vocabulary, 2, context, 4, GF_F16));
  EXPECT_STREQ(first.architecture, "qwen3moe");

  options_.kv_type = GF_Q8_0;
  options_.cache_tokens = 1024;
  ASSERT_EQ(open(options_), GF_OK) << gf_last_error();
  EXPECT_EQ(std::pair(info().kv_type, info().cache_tokens), (std::pair<gf_type, int64_t>(GF_Q8_0, 1024)));
  EXPECT_EQ(generate(request_for(prompt_, 4)).tokens.size(), 4);

  gf_model* model = nullptr;
  expect_status(
      gf_model_open(gf::Gguf(scratch_ / "model.gguf").get(), gf::Device("cpu").get(), &options_, &model),
      GF_INVALID_ARGUMENT, "cache_tokens");
  options_.kv_type = GF_Q4_K;
  expect_status(open(options_), GF_INVALID_ARGUMENT, "kv_type");
  EXPECT_EQ(engine_, nullptr);

  // A program of the first release has no such fields, and no room for their answers.
  options_.size = offsetof(gf_model_options, kv_type);
  ASSERT_EQ(open(options_), GF_OK) << gf_last_error();
  gf_model_info older{.size = offsetof(gf_model_info, cache_tokens), .cache_tokens = -7};
  gf::check(gf_engine_describe(engine_, &older));
  EXPECT_EQ(std::tuple(older.context, older.cache_tokens, info().kv_type), std::tuple(context, -7, GF_F16));
}

TEST_F(CEngine, DrawsWhatAModelDraws) {
  gf_request request = request_for(prompt_, 8);
  std::tie(request.temperature, request.top_k, request.top_p, request.min_p) =
      std::tuple(2.0F, 50, 0.8F, 0.2F);
  request.seed = 5;
  request.likeliest_count = 2;
  const Answer answer = generate(request);
  ASSERT_EQ(answer.tokens.size(), 8);
  EXPECT_EQ(answer.update.ending, GF_ENDING_MAX_TOKENS);

  gf_model* model = nullptr;
  gf::check(
      gf_model_open(gf::Gguf(scratch_ / "model.gguf").get(), gf::Device("cpu").get(), &options_, &model));
  std::vector<float> logits(vocabulary);
  int32_t sampled = 0;
  gf_feed feed{sizeof(gf_feed), 0, prompt_.data(), 5, 1, logits.data(), &sampled, 2.0F, 50, 0.8F, 0.2F, 5};
  for (const gf_token& token : answer.tokens) {
    gf::check(gf_model_step(model, &feed, 1));
    const double total = std::log(std::accumulate(
        logits.begin(), logits.end(), 0.0, [](double sum, float logit) { return sum + std::exp(logit); }));
    const auto best = std::ranges::max_element(logits);
    EXPECT_EQ(token.id, sampled);
    EXPECT_NEAR(token.log_probability, logits[token.id] - total, 1e-4);
    EXPECT_EQ(token.likeliest_count, 2);
    EXPECT_EQ(token.likeliest[0].id, best - logits.begin());
    EXPECT_NEAR(token.likeliest[0].log_probability, *best - total, 1e-4);
    EXPECT_LT(token.likeliest[1].log_probability, token.likeliest[0].log_probability);
    std::tie(feed.tokens, feed.count) = std::pair(&token.id, 1);
  }
  gf_model_close(model);

  request.likeliest_count = 0;
  request.log_probabilities = 1;
  const gf_token plain = generate(request).tokens.at(0);
  EXPECT_EQ(std::pair(plain.log_probability, plain.likeliest_count),
            std::pair(answer.tokens[0].log_probability, 0));
}

TEST_F(CEngine, BiasesAndPenaltiesSteerTheAnswer) {
  // The first is in the prompt. They are so far apart that the model's own logits do not count.
  const std::array<gf_token_bias, 3> biases{{{7, 900}, {1, 800}, {2, 550}}};
  const auto steered = [&](float repetition, float presence, float frequency) {
    gf_request request = request_for(prompt_, 4);
    request.biases = biases.data();
    request.bias_count = biases.size();
    request.repetition_penalty = repetition;
    request.presence_penalty = presence;
    request.frequency_penalty = frequency;
    return generate(request).ids();
  };
  EXPECT_EQ(steered(0, 0, 0), (Ids{7, 7, 7, 7}));
  EXPECT_EQ(steered(2, 0, 0), (Ids{1, 2, 7, 7}));
  EXPECT_EQ(steered(0, 150, 0), (Ids{7, 1, 7, 7}));
  EXPECT_EQ(steered(0, 0, 150), (Ids{7, 1, 7, 1}));
}

TEST_F(CEngine, DraftsUnlessItIsToldNotTo) {
  const Ids prompt = text_of(5);
  const gf_token_bias bias{7, 100};
  gf_request request = request_for(prompt, 60);
  request.biases = &bias;
  request.bias_count = 1;
  const Answer drafted = generate(request);
  EXPECT_STREQ(info().drafters, "lookup");
  EXPECT_EQ(drafted.ids(), Ids(60, 7));
  EXPECT_EQ(drafted.update.rounds + drafted.update.accepted_tokens, 60);
  EXPECT_GT(drafted.update.accepted_tokens, 40);
  EXPECT_EQ(statistics().drafted_tokens, drafted.update.drafted_tokens);

  options_.draft = "none";
  gf::check(open(options_));
  EXPECT_EQ(generate(request).update.rounds, 60);
  options_.draft = "head";
  expect_status(open(options_), GF_INVALID_ARGUMENT, "has no MTP head");
  options_.draft = nullptr;
  options_.draft_tokens = 16;
  expect_status(open(options_), GF_INVALID_ARGUMENT, "draft_tokens");
}

TEST_F(CEngine, TellsWhyAnAnswerEnded) {
  gf_request request = request_for(prompt_, 0);
  request.mask = [](void* user, const int32_t* answer, size_t count, uint32_t* words, size_t word_count) {
    EXPECT_EQ(word_count, (vocabulary + 31) / 32);
    const int32_t next = count == 0 ? 30 : answer[count - 1] + 1;
    words[next / 32] = 1U << next % 32;
    return next == *static_cast<int*>(user) ? 9 : 0;
  };
  int failing_token = 33;
  request.user = &failing_token;
  Answer answer = generate(request);
  EXPECT_EQ(std::pair(answer.ids(), answer.update.ending),
            std::pair(Ids{30, 31, 32}, gf_ending{GF_ENDING_FAILED}));
  expect_status(answer.update.status, GF_INVALID_ARGUMENT, "mask: the function failed with 9");

  const Ids end_tokens{200, 32};
  request.end_tokens = end_tokens.data();
  request.end_token_count = 2;
  answer = generate(request);
  EXPECT_EQ(std::pair(answer.ids(), answer.update.ending),
            std::pair(Ids{30, 31}, gf_ending{GF_ENDING_END_TOKEN}));
  EXPECT_EQ(answer.update.status, GF_OK);

  EXPECT_EQ(generate(request_for(text_of(context - 2), 0)).update.ending, GF_ENDING_CONTEXT);
}

TEST_F(CEngine, RequestsOfOneGroupSharePrefixes) {
  const Ids prompt = text_of(150);
  const Answer read = generate(request_for(prompt, GF_PROMPT_ONLY));
  EXPECT_EQ(std::tuple(read.tokens.size(), read.update.cached_tokens, read.update.read_tokens),
            std::tuple(0, 0, 150));

  gf_request request = request_for(prompt, 3);
  const Answer cached = generate(request);
  request.cache_group = 1;
  const Answer cold = generate(request);
  EXPECT_GE(cached.update.cached_tokens, 128);
  EXPECT_EQ(cold.update.cached_tokens, 0);
  EXPECT_EQ(cached.ids(), cold.ids());

  const gf_statistics counts = statistics();
  EXPECT_EQ(std::tuple(counts.prompt_tokens, counts.cached_tokens, counts.generated_tokens),
            std::tuple(450, cached.update.cached_tokens, 6));
  EXPECT_GT(counts.steps, 0);
  EXPECT_GT(counts.pages, 0);
}

TEST_F(CEngine, ARecurrentModelResumesWhereItWasTold) {
  TinyLanguageModel tiny("qwen35moe");
  tiny.set("context_length", uint32_t{context});
  gf_engine_close(std::exchange(engine_, nullptr));
  tiny.seeded().write(scratch_ / "model.gguf");
  gf::check(open(options_));
  EXPECT_EQ(info().recurrent, 1);

  Ids prompt = text_of(60);
  const int32_t point = 37;
  gf_request request = request_for(prompt, 1);
  request.resume_points = &point;
  request.resume_point_count = 1;
  generate(request);
  prompt[point + 3] += 1;
  EXPECT_EQ(generate(request_for(prompt, 1)).update.cached_tokens, point);
}

TEST_F(CEngine, BadCallsNameTheirCause) {
  const auto expect_refused = [&](const char* words, const std::function<void(gf_request&)>& spoil) {
    gf_request request = request_for(prompt_, 2);
    spoil(request);
    expect_status(refusal(request), GF_INVALID_ARGUMENT, words);
  };
  const Ids outside{vocabulary}, long_prompt = text_of(context + 1);
  expect_refused("size", [](gf_request& request) { request.size = 0; });
  expect_refused("prompt", [](gf_request& request) { request.prompt_count = 0; });
  expect_refused("prompt", [](gf_request& request) { request.prompt_count = -1; });
  expect_refused("prompt", [](gf_request& request) { request.prompt = nullptr; });
  expect_refused("300", [&](gf_request& request) { request = request_for(outside, 1); });
  expect_refused("context", [&](gf_request& request) { request = request_for(long_prompt, 1); });
  expect_refused("max_tokens", [](gf_request& request) { request.max_tokens = -2; });
  expect_refused("temperature", [](gf_request& request) { request.temperature = NAN; });
  expect_refused("top_p", [](gf_request& request) { request.top_p = 2; });
  expect_refused("biases", [](gf_request& request) { request.bias_count = 1; });
  expect_refused("likeliest_count", [](gf_request& request) { request.likeliest_count = 33; });

  struct Grown {  // as a later header would declare it
    gf_request request;
    int64_t added;
  } grown{request_for(prompt_, 2), 1};
  grown.request.size = sizeof(grown);
  expect_status(refusal(grown.request), GF_UNSUPPORTED, "a field is set");
  grown.added = 0;
  const gf_request_id id = submit(grown.request);

  // None of these takes a token.
  gf_token token;
  gf_update update{};
  expect_status(gf_engine_poll(engine_, id, 1, &token, 1, &update), GF_INVALID_ARGUMENT, "update");
  update.size = sizeof(update);
  expect_status(gf_engine_poll(engine_, id, 1, nullptr, 1, &update), GF_INVALID_ARGUMENT, "tokens");
  expect_status(gf_engine_poll(engine_, id, NAN, &token, 1, &update), GF_INVALID_ARGUMENT, "seconds");
  expect_status(gf_engine_poll(nullptr, id, 1, &token, 1, &update), GF_INVALID_ARGUMENT, "engine");
  EXPECT_EQ(finish(id).tokens.size(), 2);
  EXPECT_EQ(gf_engine_poll(engine_, id, 0, &token, 1, &update), GF_INVALID_ARGUMENT);
  EXPECT_EQ(gf_engine_cancel(engine_, id), GF_OK);
}

TEST_F(CEngine, ARequestThatIsNotPolledPauses) {
  gf_request request = request_for(prompt_, 0);
  request.most_unread = 2;
  const gf_request_id paused = submit(request);
  generate(request_for(prompt_, 30));
  EXPECT_LE(statistics().generated_tokens, 30 + 3);  // one more may have been under way
  Answer answer;
  while (answer.tokens.size() < 10) poll(paused, INFINITY, answer);
  EXPECT_EQ(answer.update.ending, GF_ENDING_NONE);  // and closing the engine stops it
}

TEST_F(CEngine, OneThreadServesManyRequests) {
  std::map<gf_request_id, Answer> answers;
  for (int count = 1; count <= 9; ++count) answers[submit(request_for(prompt_, count))];
  for (size_t ended = 0; ended < answers.size();) {
    std::array<gf_request_id, 2> ids{};
    size_t count = 0;
    gf::check(gf_engine_wait(engine_, INFINITY, ids.data(), ids.size(), &count));
    for (const gf_request_id id : std::span(ids).first(count)) {
      Answer& answer = answers.at(id);
      do {
        poll(id, 0, answer);
      } while (answer.update.ending == GF_ENDING_NONE && answer.update.count != 0);
      if (answer.update.ending != GF_ENDING_NONE) ++ended;
    }
  }
  const Ids longest = answers.rbegin()->second.ids();
  ASSERT_EQ(longest.size(), 9);
  auto end = longest.begin();
  for (const auto& [id, answer] : answers) EXPECT_EQ(answer.ids(), Ids(longest.begin(), ++end));
}

TEST_F(CEngine, ThreadsGetWhatTheyGetAloneBesideBadNeighbours) {
  constexpr int threads = 6;
  const auto sampled = [&](int index) {
    const Ids prompt = text_of(3 + 5 * index, index);
    gf_request request = request_for(prompt, 10);
    request.temperature = 1;
    request.seed = index;
    return generate(request).ids();
  };
  const auto misbehave = [&](int index) {
    gf_request request = request_for(prompt_, 0);
    request.top_k = -1 - index;
    expect_status(refusal(request), GF_INVALID_ARGUMENT, join_text(request.top_k));

    request.top_k = 0;
    request.mask = [](void*, const int32_t*, size_t, uint32_t*, size_t) { return 0; };  // allows nothing
    const gf_update failed = generate(request).update;
    EXPECT_EQ(failed.ending, GF_ENDING_FAILED);
    expect_status(failed.status, GF_INVALID_ARGUMENT, "mask");

    // What a mask function uses may go as soon as its request is cancelled.
    bool cancelled = false;
    request.user = &cancelled;
    request.mask = [](void* user, const int32_t*, size_t, uint32_t* words, size_t) {
      EXPECT_FALSE(*static_cast<bool*>(user));
      words[0] = 1;
      return 0;
    };
    const gf_request_id id = submit(request);
    Answer begun;
    poll(id, INFINITY, begun);
    gf::check(gf_engine_cancel(engine_, id));
    cancelled = true;
    return sampled(index);
  };

  std::array<Ids, threads> together;
  std::array<std::thread, threads> running;
  for (int index = 0; index < threads; ++index)
    running[index] =
        std::thread([&, index] { together[index] = index % 2 == 0 ? sampled(index) : misbehave(index); });
  for (std::thread& thread : running) thread.join();
  for (int index = 0; index < threads; ++index) {
    EXPECT_EQ(together[index].size(), 10);
    EXPECT_EQ(together[index], sampled(index));
  }
}

}  // namespace
}  // namespace gatefuse
