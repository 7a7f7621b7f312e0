#include "whole_model/round_costs.h"

#include <cmath>

#include "whole_model/walk.h"
#include "whole_model/workload.h"

namespace gatefuse::cli {

std::vector<Option> RoundChoice::options() {
  draft = "auto";
  return options_with(
      {{"--draft", "WHO", "auto (default), lookup, head, or the file of a head or a draft model", &draft},
       {"--drafts", "N,...", "The drafts of a round", &drafts, 1, engine::most_drafts},
       {"--shortlist", "N,...", "Draft from the first of this many parts of the vocabulary: 1, 2, 4 or 8",
        &shortlists, 1, 8},
       {"--prompt", "N", "The tokens before the first round", &prompt_tokens, 1, 1 << 22},
       {"--rounds", "N", "Of each run", &rounds, 3, 1 << 16}});
}

int RoundChoice::context() const {
  return static_cast<int>(prompt_tokens + (rounds + 2) * (std::ranges::max(drafts) + 4));
}

engine::Prepared RoundChoice::prepare(const models::Model& model, const Device& opened) const {
  for (const int64_t parts : shortlists) {
    if (std::ranges::find(engine::shortlist_parts, parts) == engine::shortlist_parts.end())
      fail(Status::invalid_argument, "--shortlist: expected 1, 2, 4 or 8, got ", parts);
  }
  if (draft == "none") fail(Status::invalid_argument, "--draft: expected a drafter, got none");
  engine::Options sized = engine_options();
  sized.context = context();
  sized.sequences = 1;
  return engine::prepare_with_drafts(model, opened, sized);
}

RoundRuns::RoundRuns(const RoundChoice& choice, int64_t vocabulary) : choice_(choice) {
  for (int position = 0; position < choice.context(); ++position)
    ids_.push_back(static_cast<int32_t>(position % std::min(walk_rows, vocabulary)));
}

double RoundRuns::plain_steps(Rounds& engine) const {
  engine.start(std::span(ids_).first(choice_.prompt_tokens + 1));
  const Stopwatch stopwatch;
  for (const int32_t id : std::span(ids_).subspan(choice_.prompt_tokens, choice_.rounds))
    engine.plain_step(id);
  engine.finish();
  return stopwatch.seconds() / static_cast<double>(choice_.rounds);
}

double RoundRuns::rounds(Rounds& engine, int drafts, int depth) const {
  engine.start(std::span(ids_).first(choice_.prompt_tokens + 1));
  const int kept = std::max(drafts, 1);
  const Stopwatch stopwatch;
  for (int64_t round = 0, first = choice_.prompt_tokens; round < choice_.rounds; ++round, first += kept)
    engine.round({std::span(ids_).subspan(first, drafts + 1), kept, ids_[first + kept], depth});
  engine.finish();
  return stopwatch.seconds() / static_cast<double>(choice_.rounds);
}

std::span<const int32_t> RoundRuns::mixed_rounds(OwnRounds& engine, int depth) const {
  constexpr int tokens = 4;
  engine.shortlist_parts = 1;
  engine.forces_draws = true;
  int64_t first = choice_.prompt_tokens;
  engine.start(std::span(ids_).first(first + 1));
  for (const int kept : {1, tokens, 2}) {
    std::vector<int32_t> own(ids_.begin() + first, ids_.begin() + first + tokens);
    std::for_each(own.begin() + kept, own.end(), [](int32_t& id) { id = id == 0 ? 1 : 0; });
    first += kept;
    engine.round({own, kept, ids_[first], depth});
  }
  engine.forces_draws = false;
  return std::span(ids_).first(first + 1);
}

double chain_difference(OwnRounds& engine, std::span<const std::vector<float>> expected) {
  double largest = 0;
  for (int depth = 0; depth < std::ssize(expected); ++depth) {
    const double difference = relative_difference(engine.runner().last_draft_logits(depth), expected[depth]);
    if (std::isnan(difference)) return difference;
    largest = std::max(largest, difference);
  }
  return largest;
}

}  // namespace gatefuse::cli
