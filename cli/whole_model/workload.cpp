#include "whole_model/workload.h"

#include <algorithm>
#include <cmath>

#include "synthetic/random.h"
#include "whole_model/walk.h"

namespace gatefuse::cli {

std::string Workload::name() const {
  if (step_tokens != 1) return join_text("prefill ", step_tokens);
  if (sequences != 1) return join_text("decode, ", sequences, " sequences");
  return depth != 0 ? join_text("decode at depth ", depth) : "decode";
}

std::vector<Option> WorkloadChoice::options() {
  constexpr double longest = 1 << 22;
  return options_with(
      {{"--steps", "N", "Of decoding", &steps, 1, longest},
       {"--sequences", "N,...", "Decode this many at once; 0 for none", &sequences, 0, 4096},
       {"--depth", "N,...", "Also decode after this many tokens; 0 for none", &depths, 0, longest},
       {"--prefill", "N,...", "The lengths of prompts; 0 for none", &prompts, 0, longest},
       {"--expert-cache", "MIB,...", "Time with an expert cache of each size, even if the model fits",
        &cache_mebibytes, 0, 1 << 24},
       {"--random-ids", "", "Feed ids that have no locality, in place of the walk", &random_ids},
       {"--runs", "N", "Time each test just so often, in place of --seconds", &runs, 1, 1000}});
}

std::vector<Timing> WorkloadChoice::time(std::span<const TimedRun> contenders,
                                         const Workload& workload) const {
  return runs != 0 ? time_so_often(contenders, runs) : time_in_turns(contenders, seconds, workload.name());
}

std::vector<engine::Options> WorkloadChoice::options_for_each_cache() const {
  std::vector<engine::Options> all;
  for (const int64_t mebibytes : cache_mebibytes)
    all.emplace_back(engine_options()).expert_cache_bytes = static_cast<size_t>(mebibytes) << 20;
  return all;
}

std::vector<std::vector<Workload>> WorkloadChoice::workloads() const {
  std::vector<std::vector<Workload>> groups(2);
  const auto decoded = static_cast<int>(steps);
  for (const int64_t count : sequences) {
    if (count != 0) groups[count == 1 ? 0 : 1].push_back({static_cast<int>(count), 0, decoded});
  }
  for (const int64_t depth : depths) {
    if (depth != 0) groups[0].push_back({1, static_cast<int>(depth), decoded});
  }
  for (const int64_t tokens : prompts) {
    if (tokens != 0) groups[0].push_back({.step_tokens = static_cast<int>(tokens)});
  }
  for (std::vector<Workload>& group : groups) {
    for (Workload& workload : group) workload.walks = !random_ids;
  }
  std::erase_if(groups, [](const auto& group) { return group.empty(); });
  return groups;
}

void reserve_for(Engine& engine, std::span<const Workload> group) {
  engine.reserve(std::ranges::max(group, {}, &Workload::length).length(),
                 std::ranges::max(group, {}, &Workload::sequences).sequences);
}

WorkloadRun::WorkloadRun(Engine& engine, Workload workload, int64_t vocabulary)
    : engine_(engine), workload_(workload), vocabulary_(vocabulary) {
  // The sequences start as far apart as they can, since real ones have little in common.
  const int64_t rows = std::min(walk_rows, vocabulary);
  synthetic::Random random(4);
  const auto id = [&](int sequence, int position) {
    if (!workload.walks) return static_cast<int32_t>(random.below(vocabulary));
    return static_cast<int32_t>((sequence * rows / workload.sequences + position) % rows);
  };
  for (int position = 0; position < workload.depth; ++position) prefix_.push_back(id(0, position));
  for (int first = workload.depth; first < workload.length(); first += workload.step_tokens) {
    for (int sequence = 0; sequence < workload.sequences; ++sequence) {
      for (int token = 0; token < workload.step_tokens; ++token) ids_.push_back(id(sequence, first + token));
    }
  }
}

double WorkloadRun::time_once() {
  if (!holds_prefix_ || !engine_.rewind(workload_.depth)) {
    engine_.rewind(0);
    if (!prefix_.empty()) engine_.step(prefix_, 1, 1);
    holds_prefix_ = true;
  }
  const size_t share = ids_.size() / workload_.steps;
  std::span<const float> logits;
  const Stopwatch stopwatch;
  for (size_t first = 0; first < ids_.size(); first += share)
    logits = engine_.step(std::span(ids_).subspan(first, share), workload_.sequences, 1);
  const double seconds = stopwatch.seconds();
  logits_.assign(logits.begin(), logits.begin() + vocabulary_);
  return seconds;
}

std::vector<float> WorkloadRun::logits_again() {
  std::vector<int32_t> own = prefix_;
  for (size_t i = 0; i < ids_.size(); i += workload_.sequences) own.push_back(ids_[i]);
  std::span<const int32_t> rest = own;
  engine_.rewind(0);
  holds_prefix_ = false;
  if (workload_.step_tokens != 1) {
    engine_.step(rest.first(rest.size() - 1), 1, 0);
    rest = rest.last(1);
  }
  const std::span<const float> logits = engine_.step(rest, 1, 1);
  return {logits.begin(), logits.end()};
}

double relative_difference(std::span<const float> got, std::span<const float> expected) {
  double differences = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    differences += std::pow(static_cast<double>(got[i]) - expected[i], 2);
    squares += std::pow(static_cast<double>(expected[i]), 2);
  }
  return std::isfinite(differences + squares) ? std::sqrt(differences / squares) : NAN;
}

}  // namespace gatefuse::cli
