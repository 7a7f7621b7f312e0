// Requests, one feature at a time. crowd_test.cpp mixes them at random.
#include <thread>

#include "support/engine_helpers.h"
#include "support/file_helpers.h"

namespace gatefuse::engine {
namespace {

class Requests : public testing::Test {
 protected:
  // Greedy, by the decoder, which has neither a scheduler nor shared pages.
  Ids expected(const Loaded& loaded, Ids text, int count) {
    Decoder decoder(loaded.model, *cpu_, {.context = 2048, .arithmetic = invariant});
    Ids drawn(count);
    for (int32_t& token : drawn) {
      const Feed next{.tokens = text, .sampled = &token};
      decoder.step({&next, 1});
      text = {token};
    }
    return drawn;
  }

  // The tokens that came from the cache.
  int cached(Engine& engine, const Loaded& loaded, Request request) {
    request.max_tokens = 3;
    const Update update = answer(engine, request);
    EXPECT_EQ(ids_of(update), expected(loaded, request.prompt, 3));
    return update.cached_tokens;
  }

  std::unique_ptr<Device> cpu_ = open_device("cpu");
  RemoteDevice remote_;
  Loaded plain_{"qwen3moe"};
  Loaded recurrent_{"qwen35moe"};
  Options options_{.chunk_tokens = 40, .arithmetic = invariant, .page_tokens = 16};
  Ids ids_ = text_of(50);
};

Ids first(const Ids& ids, int count) { return {ids.begin(), ids.begin() + count}; }

TEST_F(Requests, SayWhyTheyEnded) {
  const Ids whole = expected(plain_, ids_, 47);
  for (Device* device : {cpu_.get(), static_cast<Device*>(&remote_)}) {
    Engine engine(plain_.model, *device, options_);
    const auto expect = [&](const Request& request, Ending ending, int count) {
      const Update update = answer(engine, request);
      EXPECT_EQ(update.ending, ending);
      EXPECT_EQ(ids_of(update), first(whole, count));
      EXPECT_EQ(update.read_tokens, 50);
    };
    expect({.prompt = ids_}, Ending::context, 47);
    expect({.prompt = ids_, .max_tokens = 5}, Ending::max_tokens, 5);
    expect({.prompt = ids_, .max_tokens = 0}, Ending::max_tokens, 0);
    expect({.prompt = ids_, .end_tokens = {whole[6]}}, Ending::end_token,
           std::ranges::find(whole, whole[6]) - whole.begin());
    const Statistics statistics = engine.statistics();
    EXPECT_EQ(statistics.used_pages, 0);
    EXPECT_GT(statistics.replayed_steps, 45);
  }
}

TEST_F(Requests, GiveLogitsAndLogProbabilities) {
  Decoder decoder(plain_.model, *cpu_, {.arithmetic = invariant});
  const Ids ids = text_of(90);
  const Logits all = feed(decoder, ids);
  options_.chunk_tokens = 80;
  Engine engine(plain_.model, remote_, options_);
  for (const int rows : {90, 3})
    EXPECT_EQ(answer(engine, {.prompt = ids, .max_tokens = 0, .logit_rows = rows}).logits,
              rows_from(all, 90 - rows));

  const Logits last = rows_from(all, 89);
  double sum = 0;
  for (const float logit : last) sum += std::exp(logit);
  const RequestId other = engine.submit({.prompt = ids_, .max_tokens = 4, .top_log_probabilities = 7});
  const Token token =
      answer(engine,
             {.prompt = ids, .max_tokens = 1, .sampling = {.temperature = 3}, .top_log_probabilities = 2})
          .tokens.at(0);
  EXPECT_NEAR(token.log_probability, last[token.id] - std::log(sum), 1e-4);
  ASSERT_EQ(token.likeliest.size(), 2);
  EXPECT_EQ(token.likeliest[0].id, std::ranges::max_element(last) - last.begin());
  EXPECT_NEAR(token.likeliest[1].log_probability, last[token.likeliest[1].id] - std::log(sum), 1e-4);
  EXPECT_EQ(finish(engine, other).tokens.at(3).likeliest.size(), 7);
}

TEST_F(Requests, KeepToTheirBiasesPenaltiesAndMasks) {
  Engine engine(plain_.model, remote_, options_);
  const std::vector<TokenBias> three{{7, 300}, {8, 200}, {9, 100}};
  EXPECT_EQ(ids_of(answer(engine, {.prompt = {1}, .max_tokens = 3, .sampling = {.biases = three}})),
            (Ids{7, 7, 7}));
  EXPECT_EQ(
      ids_of(answer(
          engine, {.prompt = {7}, .max_tokens = 3, .sampling = {.presence_penalty = 1000, .biases = three}})),
      (Ids{7, 8, 9}));
  EXPECT_EQ(ids_of(answer(
                engine,
                {.prompt = {7}, .max_tokens = 2, .sampling = {.repetition_penalty = 100, .biases = three}})),
            (Ids{8, 9}));
  const Masker counting = [](std::span<const int32_t> so_far, std::span<uint32_t> mask) {
    const int next = so_far.empty() ? 30 : so_far.back() + 1;
    mask[next / 32] = 1U << (next % 32);
  };
  EXPECT_EQ(ids_of(answer(engine, {.prompt = ids_, .max_tokens = 4, .masker = counting})),
            (Ids{30, 31, 32, 33}));
}

TEST_F(Requests, TakeTheirMasksFromAGuideUntilItIsClosed) {
  Engine engine(plain_.model, remote_, options_);
  const auto guide = std::make_shared<Guide>();
  const RequestId guided = engine.submit({.prompt = ids_, .guide = guide});
  const RequestId other = engine.submit({.prompt = {1}, .max_tokens = 12});
  for (int32_t token = 3; token < 7; ++token) {
    // From the second on, it is slow enough to sit out steps.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_EQ(guide->exchange({1U << token}), token);
  }
  guide->close("no such rule");
  const Update update = finish(engine, guided);
  EXPECT_EQ(ids_of(update), (Ids{3, 4, 5, 6}));
  EXPECT_EQ(update.error, "no such rule");
  EXPECT_EQ(ids_of(finish(engine, other)), expected(plain_, {1}, 12));
}

TEST_F(Requests, ShareWhatTheyHaveInCommon) {
  Engine engine(plain_.model, remote_, options_);
  EXPECT_EQ(cached(engine, plain_, {.prompt = ids_}), 0);
  EXPECT_EQ(cached(engine, plain_, {.prompt = ids_}), 49);
  EXPECT_EQ(cached(engine, plain_, {.prompt = joined(first(ids_, 37), text_of(5, 8))}), 37);
  EXPECT_EQ(cached(engine, plain_, {.prompt = joined(ids_, expected(plain_, ids_, 9))}), 52);
  EXPECT_EQ(cached(engine, plain_, {.prompt = ids_, .cache_group = 1}), 0);
  // A text that needs all pages evicts the others.
  EXPECT_EQ(cached(engine, plain_, {.prompt = text_of(93, 4)}), 0);
  EXPECT_EQ(cached(engine, plain_, {.prompt = ids_}), 0);
}

TEST_F(Requests, ThatComeTogetherComputeTheirPrefixOnce) {
  options_.sequences = 8;
  Engine engine(plain_.model, remote_, options_);
  std::vector<RequestId> ids(8);
  for (RequestId& id : ids) id = engine.submit({.prompt = ids_, .max_tokens = 20});
  for (const RequestId id : ids) EXPECT_EQ(ids_of(finish(engine, id)), expected(plain_, ids_, 20));
  EXPECT_GE(engine.statistics().cached_tokens, 7 * 32);
}

TEST_F(Requests, ResumeARecurrentStateNearWhereTheyDiffer) {
  options_.context = 2048;
  Engine engine(recurrent_.model, remote_, options_);
  // A turn whose answer's opening is dropped from the next, with a hint and without.
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = ids_, .resume_points = {45}}), 0);
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = joined(first(ids_, 47), text_of(9, 5))}), 45);
  const Ids text = text_of(700, 6);
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = text}), 0);
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = joined(first(text, 699), ids_)}), 698);
  // The answer goes on.
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = joined(text, expected(recurrent_, text, 9))}), 702);
  // Edits, of which the second finds a checkpoint where the first parted.
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = joined(first(text, 600), ids_)}), 572);
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = joined(first(text, 600), text_of(9, 7))}), 600);
  EXPECT_EQ(cached(engine, recurrent_, {.prompt = joined(first(text, 550), ids_)}), 512);
}

TEST_F(Requests, GiveBackThePagesThatLeftTheirWindow) {
  const Loaded windowed("gemma3");
  options_.context = 1024;
  options_.sequences = 1;
  Engine engine(windowed.model, remote_, options_);
  // 64 pages for the layer that sees all.
  EXPECT_EQ(engine.statistics().pages, 64 + 9);
  const Ids text = text_of(1000);
  EXPECT_EQ(cached(engine, windowed, {.prompt = text}), 0);
  EXPECT_EQ(cached(engine, windowed, {.prompt = joined(first(text, 930), ids_)}), 930);
  EXPECT_EQ(cached(engine, windowed, {.prompt = joined(first(text, 500), ids_)}), 0);
}

TEST_F(Requests, ThatNobodyReadsPauseAndMakeRoom) {
  options_.sequences = 1;
  Engine engine(recurrent_.model, remote_, options_);
  const RequestId unread = engine.submit({.prompt = ids_, .max_tokens = 30, .most_unread = 4});
  EXPECT_EQ(engine.wait_for_news(60), std::vector{unread});
  EXPECT_EQ(answer(engine, {.prompt = {1, 2}, .max_tokens = 9}).tokens.size(), 9);
  EXPECT_EQ(engine.statistics().generated_tokens, 4 + 9);
  EXPECT_EQ(engine.statistics().preemptions, 1);
  const Ids one = ids_of(engine.poll(unread, 0, 1));
  EXPECT_EQ(one.size(), 1);
  EXPECT_EQ(joined(one, ids_of(finish(engine, unread))), expected(recurrent_, ids_, 30));
  expect_error(Status::invalid_argument, "neither ended", [&] { engine.poll(unread); });
}

TEST_F(Requests, StopInTheMidstOfAStepOnTheCpu) {
  options_.context = options_.chunk_tokens = 4096;
  Engine engine(recurrent_.model, *cpu_, options_);
  const Ids text = text_of(4000);
  const RequestId id = engine.submit({.prompt = text});
  while (engine.poll(id).read_tokens == 0) std::this_thread::yield();
  engine.cancel(id);
  EXPECT_EQ(once_idle(engine).used_pages, 0);
  // What was left half done is not used.
  cached(engine, recurrent_, {.prompt = first(text, 600)});
}

TEST_F(Requests, ThatAreBadAreRefusedWithTheCause) {
  Engine engine(plain_.model, *cpu_, options_);
  for (const auto& [words, request] : std::initializer_list<std::pair<const char*, Request>>{
           {"at least one token", {}},
           {"97 tokens, and the context holds 96", {.prompt = text_of(97)}},
           {"prompt: expected ids from 0 to 299, got 300", {.prompt = {300}}},
           {"end_tokens", {.prompt = ids_, .end_tokens = {-1}}},
           {"max_tokens", {.prompt = ids_, .max_tokens = -1}},
           {"temperature", {.prompt = ids_, .sampling = {.temperature = NAN}}},
           {"repetition_penalty", {.prompt = ids_, .sampling = {.repetition_penalty = 0}}},
           {"frequency_penalty", {.prompt = ids_, .sampling = {.frequency_penalty = NAN}}},
           {"logit_bias", {.prompt = ids_, .sampling = {.biases = {{300, 1}}}}},
           {"logit_bias", {.prompt = ids_, .sampling = {.biases = {{3, INFINITY}}}}},
           {"top_log_probabilities", {.prompt = ids_, .top_log_probabilities = 33}},
           {"logit_rows", {.prompt = ids_, .logit_rows = 51}},
           {"resume_points", {.prompt = ids_, .resume_points = {51}}}}) {
    expect_error(Status::invalid_argument, words, [&, &request = request] { engine.submit(request); });
  }
  EXPECT_EQ(engine.statistics().waiting, 0);
}

TEST_F(Requests, FailAlone) {
  const Poisoned poisoned(recurrent_);
  options_.sequences = 4;
  Engine engine(poisoned.model, remote_, options_);
  const Masker throwing = [](std::span<const int32_t> so_far, std::span<uint32_t> mask) {
    if (so_far.size() == 2) fail(Status::unsupported, "no such rule");
    mask[0] = 1;
  };
  for (const auto& [words, request] : std::initializer_list<std::pair<const char*, Request>>{
           {"not finite", {.prompt = joined(ids_, {Poisoned::token, 1})}},
           {"not finite", {.prompt = ids_, .sampling = {.biases = {{Poisoned::token, 1000}}}}},
           {"no such rule", {.prompt = ids_, .masker = throwing}},
           {"allow no token", {.prompt = ids_, .masker = [](auto /*so_far*/, auto /*mask*/) {}}}}) {
    const RequestId bad = engine.submit(request);
    EXPECT_EQ(ids_of(answer(engine, {.prompt = ids_, .max_tokens = 9})), expected(recurrent_, ids_, 9));
    const Update update = finish(engine, bad);
    EXPECT_EQ(update.ending, Ending::failed);
    EXPECT_NE(update.error.find(words), std::string::npos) << update.error;
    EXPECT_EQ(engine.statistics().used_pages, 0);
  }
}

TEST_F(Requests, FailWithTheDeviceAndLeaveNothingInTheCache) {
  Engine engine(plain_.model, remote_, options_);
  EXPECT_EQ(cached(engine, plain_, {.prompt = ids_}), 0);
  remote_.lost = true;
  const Update update = answer(engine, {.prompt = joined(ids_, text_of(20, 9))});
  EXPECT_EQ(std::tuple(update.ending, update.status, update.error),
            std::tuple(Ending::failed, Status::device_error, "lost"));
  EXPECT_EQ(engine.statistics().used_pages + engine.statistics().cached_pages, 0);
  remote_.lost = false;
  EXPECT_EQ(cached(engine, plain_, {.prompt = ids_}), 0);
}

}  // namespace
}  // namespace gatefuse::engine
