#include "engine/draft_policy.h"

#include <numeric>

#include "engine/lookup_drafter.h"

namespace gatefuse::engine {
namespace {

// Of any round, for which the host waits before it queues the next step.
constexpr double round_cost = 0.03;
constexpr int deepest_chosen_chain = 6;

// Each count of tokens is a shape that must be recorded, so the larger ones come in steps.
bool is_usual_size(int tokens) { return tokens <= 8 || tokens % (tokens <= 32 ? 4 : 8) == 0; }

}  // namespace

void DraftPolicy::give_drafters(Job& job) const {
  if (job.request.drafter) return job.drafters.push_back(job.request.drafter);
  if (drafts_.vocabulary != 0) job.drafters.push_back(job.chain_drafter = std::make_shared<ChainDrafter>());
  if (drafts_.looks_up) job.drafters.push_back(std::make_shared<LookupDrafter>(job.prompt_length));
}

double DraftPolicy::cost(int tokens) const {
  return tokens == 1 ? 1 : 1 + drafts_.several_cost + drafts_.token_cost * (tokens - 1);
}

// Of all requests together.
int DraftPolicy::budget(int requests) const {
  const int by_tokens = std::min(most_round_tokens, setup_.logit_rows()) - requests;
  if (!drafts_.takes_states) return by_tokens;
  return std::min(by_tokens, setup_.draft_states - (drafts_.chain_takes_state ? requests : 0));
}

Draft DraftPolicy::best_draft(const Candidate& candidate) const {
  const int most = std::min(candidate.room, drafts_.length != 0 ? drafts_.length : most_drafts);
  Draft best;
  double best_gain = -1;
  for (const std::shared_ptr<Drafter>& drafter : candidate.job->drafters) {
    Draft draft = drafter->propose(candidate.job->tokens, most);
    double gain = 0;
    for (const double chance : draft.chances) gain += std::max(chance - drafts_.token_cost, 0.0);
    if (draft.size() == 0 || gain <= best_gain) continue;
    best = std::move(draft);
    best_gain = gain;
  }
  return best;
}

// Takes the likeliest drafts first, while each raises the tokens that the step gives for its cost. The more
// requests there are, the likelier a draft must be for that.
std::vector<int> DraftPolicy::paying_lengths(std::span<const Candidate> candidates) const {
  const auto requests = static_cast<int>(candidates.size());
  std::vector<std::pair<double, int>> offers;
  for (int index = 0; index < requests; ++index) {
    for (const double chance : candidates[index].draft.chances) offers.emplace_back(chance, index);
  }
  std::ranges::sort(offers, std::greater());
  const bool is_fixed = drafts_.length != 0;
  double expected = requests;
  double best_rate = expected / cost(requests);
  int best_count = 0;
  for (int count = 1; count <= std::min(static_cast<int>(offers.size()), budget(requests)); ++count) {
    expected += offers[count - 1].first;
    const double rate = expected / (cost(requests + count) + round_cost);
    if (!is_fixed && (rate <= best_rate || !is_usual_size(requests + count))) continue;
    best_rate = rate;
    best_count = count;
  }
  std::vector<int> lengths(requests);
  for (const auto& [chance, index] : std::span(offers).first(best_count)) ++lengths[index];
  return lengths;
}

bool DraftPolicy::choose(std::span<Candidate> candidates) const {
  for (Candidate& candidate : candidates) candidate.draft = best_draft(candidate);
  const std::vector<int> lengths = paying_lengths(candidates);
  for (size_t index = 0; index < candidates.size(); ++index) {
    Draft& draft = candidates[index].draft;
    draft.chances.resize(lengths[index]);
    if (!draft.tokens.empty()) draft.tokens.resize(lengths[index]);
  }
  return std::ranges::max(lengths) != 0;
}

int DraftPolicy::best_depth(std::span<const double> chances, int deepest) const {
  const auto requests = static_cast<int>(chances.size());
  std::vector<double> reached(requests, 1);
  double expected = requests;
  double best_rate = expected / cost(requests);
  int best = 0;
  for (int depth = 1; depth <= deepest; ++depth) {
    std::ranges::transform(reached, chances, reached.begin(), std::multiplies());
    expected += std::reduce(reached.begin(), reached.end());
    const double chains = depth * drafts_.chain_cost * cost(requests);
    const double rate = expected / (cost(requests * (depth + 1)) + round_cost + chains);
    if (rate <= best_rate) continue;
    best_rate = rate;
    best = depth;
  }
  return best;
}

int DraftPolicy::chain_depth(std::span<const Candidate> candidates) const {
  const auto requests = static_cast<int>(candidates.size());
  std::vector<double> chances;
  bool wants_trial = false;
  bool is_wanted = false;
  for (const auto& [job, room, draft] : candidates) {
    const ChainDrafter* drafter = job->chain_drafter.get();
    // A copy that is likely to outlast this step needs no chain.
    const bool is_copying =
        drafter != nullptr && !draft.tokens.empty() && draft.size() > 2 && draft.chances.back() > 0.5;
    const bool can_use = drafter != nullptr && room > 0 && !is_copying;
    chances.push_back(can_use ? drafter->chance() : 0);
    wants_trial = wants_trial || (can_use && drafter->wants_trial(job->known()));
    is_wanted = is_wanted || can_use;
  }
  const int fitting = is_wanted ? std::max(budget(requests) / requests, 0) : 0;
  if (drafts_.length != 0) return std::min(drafts_.length, fitting);
  const int deepest = std::min(deepest_chosen_chain, fitting);
  if (const int depth = best_depth(chances, deepest); depth != 0 || !wants_trial) return depth;
  // Under a load at which even good drafts would not pay, there is nothing to find out.
  constexpr double good_chance = 0.9;
  return std::min(best_depth(std::vector(requests, good_chance), deepest), 1);
}

// A vocabulary starts with its commonest tokens, but only with those of English and of code. So the list is
// as long as the latest tokens ask for: another language pays for more rows of the matrix, and loses no
// drafts.
int DraftPolicy::shortlist(std::span<const Candidate> candidates) const {
  constexpr size_t recent = 256;
  constexpr double cost_of_all_rows = 0.2;  // as much as missing this share of the tokens
  int best = drafts_.vocabulary;
  double least_loss = 1;
  for (const int parts : shortlist_parts) {
    const int rows = drafts_.shortlist(parts);
    double loss = cost_of_all_rows / parts;
    for (const Candidate& candidate : candidates) {
      const std::vector<int32_t>& text = candidate.job->tokens;
      const std::span latest = std::span(text).last(std::min(recent, text.size()));
      const auto missing = std::ranges::count_if(latest, [&](int32_t token) { return token >= rows; });
      loss += static_cast<double>(missing) / static_cast<double>(latest.size() * candidates.size());
    }
    if (loss >= least_loss) continue;
    least_loss = loss;
    best = rows;
  }
  return best;
}

}  // namespace gatefuse::engine
