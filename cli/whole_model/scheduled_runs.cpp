#include "whole_model/scheduled_runs.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "progress.h"
#include "text.h"
#include "timing.h"
#include "whole_model/named_sampling.h"
#include "whole_model/walk.h"
#include "whole_model/workload.h"

namespace gatefuse::cli {
namespace {

constexpr double longest_wait = 60;  // of one call, which is then made again
constexpr size_t fewest_runs = 3;
constexpr int most_attempts = 5;

engine::Update checked(engine::Update update) {
  if (update.ending == engine::Ending::failed) fail(update.status, update.error);
  return update;
}

// Unlike std::max, it keeps a NaN.
double worse(double first, double second) { return first > second || std::isnan(first) ? first : second; }

}  // namespace

std::vector<int32_t> ScheduledRuns::walk(int64_t first, int count) const {
  const int64_t rows = std::min(walk_rows, engine_.model().vocabulary());
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(first++ % rows);
  return ids;
}

engine::Update ScheduledRuns::run_alone(engine::Request request) {
  const engine::RequestId id = engine_.submit(std::move(request));
  engine::Update update;
  while (update.ending == engine::Ending::none) update = checked(engine_.poll(id, longest_wait));
  return update;
}

std::optional<double> ScheduledRuns::decode(const Crowd& crowd, const std::string& sampling,
                                            std::vector<Answer>& answers) {
  const int64_t vocabulary = engine_.model().vocabulary();
  answers.assign(crowd.requests, {sampling_request(sampling, vocabulary)});
  std::map<engine::RequestId, Answer*> open;
  for (int index = 0; index < crowd.requests; ++index) {
    engine::Request& request = answers[index].request;
    request.prompt = walk(index * std::min(walk_rows, vocabulary) / crowd.requests, crowd.prompt_tokens);
    request.max_tokens = crowd.answer_tokens;
    request.sampling.seed = index + 1;
    request.cache_group = ++groups_;
    open[engine_.submit(request)] = &answers[index];
  }

  // The engine's own count is taken with the time, since it may be a step ahead of what has been polled.
  struct Moment {
    double seconds;
    int64_t tokens;
  };
  const Stopwatch stopwatch;
  const auto now = [&] { return Moment{stopwatch.seconds(), engine_.statistics().generated_tokens}; };
  std::optional<Moment> all_began;
  std::optional<Moment> one_ended;
  for (int began = 0; !open.empty();) {
    for (const engine::RequestId id : engine_.wait_for_news(longest_wait)) {
      engine::Update update = checked(engine_.poll(id));
      std::vector<engine::Token>& tokens = open.at(id)->tokens;
      if (tokens.empty() && !update.tokens.empty()) ++began;
      std::ranges::move(update.tokens, std::back_inserter(tokens));
      if (update.ending != engine::Ending::none) open.erase(id);
    }
    if (one_ended) continue;
    if (std::ssize(open) < crowd.requests) {
      one_ended = now();
    } else if (began == crowd.requests && !all_began) {
      all_began = now();
    }
  }
  for (const Answer& answer : answers) {
    if (std::ssize(answer.tokens) != crowd.answer_tokens)
      fail(Status::internal, "a request got ", answer.tokens.size(), " of its ", crowd.answer_tokens,
           " tokens");
  }
  if (!all_began || !one_ended || one_ended->tokens == all_began->tokens) return {};
  return (one_ended->seconds - all_began->seconds) /
         static_cast<double>(one_ended->tokens - all_began->tokens);
}

double ScheduledRuns::seconds_per_token(const Crowd& crowd, const std::string& sampling,
                                        std::vector<Answer>& answers) {
  // On a busy machine, this thread may sleep through all the steps of a small model.
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    if (const std::optional<double> seconds = decode(crowd, sampling, answers)) return *seconds;
  }
  fail(Status::invalid_argument, "--tokens: with ", crowd.answer_tokens, ", one of ",
       count_text(crowd.requests, "request"), " ended before all were decoding; give more");
}

// Against the logits that the prompt and the answer give as one cold prompt.
double ScheduledRuns::error_of(const Answer& answer) {
  engine::Request whole{.prompt = answer.request.prompt,
                        .max_tokens = 0,
                        .logit_rows = static_cast<int>(answer.tokens.size()),
                        .cache_group = ++groups_};
  for (const engine::Token& token : answer.tokens) whole.prompt.push_back(token.id);
  whole.prompt.pop_back();
  return answer_error(answer.request, answer.tokens, run_alone(std::move(whole)).logits);
}

std::vector<DecodingResult> ScheduledRuns::time_decoding(const Crowd& crowd,
                                                         std::span<const std::string> samplings,
                                                         double seconds) {
  const double all_tokens = static_cast<double>(crowd.requests) * crowd.answer_tokens;
  std::vector<std::vector<Answer>> answers(samplings.size());
  std::vector<TimedRun> runs;
  runs.reserve(samplings.size());
  for (size_t index = 0; index < samplings.size(); ++index)
    runs.emplace_back(
        [&, index] { return all_tokens * seconds_per_token(crowd, samplings[index], answers[index]); });
  std::vector<DecodingResult> results;
  for (const Timing& timing : time_in_turns(runs, seconds, count_text(crowd.requests, "request"))) {
    const std::vector<Answer>& last = answers[results.size()];
    double difference = error_of(last.front());
    if (last.size() > 1) difference = worse(difference, error_of(last.back()));
    results.push_back({all_tokens / timing.median, timing.runs, difference});
  }
  return results;
}

std::vector<FirstTokenResult> ScheduledRuns::time_first_token(int prompt_tokens, int shared_tokens,
                                                              double seconds) {
  const std::vector<int32_t> original = walk(0, prompt_tokens);
  std::vector<int32_t> edited = walk(0, shared_tokens);
  const int64_t far_away = shared_tokens + std::min(walk_rows, engine_.model().vocabulary()) / 2;
  std::ranges::copy(walk(far_away, prompt_tokens - shared_tokens), std::back_inserter(edited));
  const auto first_token = [&](const std::vector<int32_t>& prompt, uint64_t group) {
    return run_alone({.prompt = prompt, .max_tokens = 1, .logit_rows = 1, .cache_group = group});
  };

  // These also warm up.
  show_progress("first tokens");
  const std::vector<float> original_logits = first_token(original, ++groups_).logits;
  const std::vector<float> edited_logits = first_token(edited, ++groups_).logits;

  struct Test {
    FirstTokenResult result;
    std::vector<double> times;
  };
  const auto measure = [&](Test& test, const std::vector<int32_t>& prompt, std::span<const float> expected) {
    const Stopwatch stopwatch;
    const engine::Update update = first_token(prompt, groups_);
    test.times.push_back(stopwatch.seconds());
    test.result.cached_tokens = update.cached_tokens;
    test.result.difference = worse(test.result.difference, relative_difference(update.logits, expected));
  };
  // Long prompts are slow, so the cold run is also what the edited one follows.
  Test cold{{"cold"}}, after_prefix{{"prefix"}}, after_edit{{"edit"}};
  for (const Stopwatch stopwatch; cold.times.size() < fewest_runs || stopwatch.seconds() < seconds;) {
    show_progress("first tokens", std::min(cold.times.size(), fewest_runs), fewest_runs);
    ++groups_;
    measure(cold, original, original_logits);
    measure(after_edit, edited, edited_logits);
    run_alone({.prompt = walk(0, shared_tokens), .max_tokens = 1, .cache_group = ++groups_});
    measure(after_prefix, original, original_logits);
  }
  std::vector<FirstTokenResult> results;
  for (Test* test : {&cold, &after_prefix, &after_edit}) {
    test->result.seconds = median(test->times);
    test->result.runs = test->times.size();
    results.push_back(test->result);
  }
  return results;
}

}  // namespace gatefuse::cli
