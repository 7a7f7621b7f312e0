#include "weights/cache/policy.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

namespace gatefuse::weights {
namespace {

// A GPU reads its own memory about this many times as fast as the link, from a laptop's to a data centre's.
constexpr double gpu_speedup = 20;
// The later misses that a copy saves, for each unit of worth that the expert has over its victim.
constexpr double misses_saved = 0.5;

HostWork work_of(const Choices& choices, int64_t experts, int64_t tokens) {
  return {experts * choices.expert_bytes, tokens * choices.expert_bytes,
          experts == 0 ? 0 : choices.tokens() * choices.row_bytes};
}

int64_t tokens_in(std::span<const Use> uses) {
  int64_t tokens = 0;
  for (const Use& use : uses) tokens += use.tokens;
  return tokens;
}

}  // namespace

Choices Choices::of_tokens(int first, int count) const {
  Choices some = *this;
  some.ids = ids.subspan(static_cast<size_t>(first) * top_k, static_cast<size_t>(count) * top_k);
  return some;
}

CachePolicy::CachePolicy(int layers, int experts, int slots)
    : table_(layers, experts, slots), tokens_of_(experts), is_ahead_(experts) {}

void CachePolicy::clear() {
  table_.clear();
  layer_ahead_ = -1;
}

void CachePolicy::count_uses(const Choices& choices) {
  for (const Use& use : uses_) tokens_of_[use.expert] = 0;
  uses_.clear();
  for (const int32_t expert : choices.ids) {
    if (tokens_of_[expert]++ == 0) uses_.push_back({expert, 0});
  }
  for (Use& use : uses_) use.tokens = tokens_of_[use.expert];
}

void CachePolicy::note(const Choices& choices) {
  count_uses(choices);
  table_.note(choices.layer, uses_, choices.tokens());
}

int CachePolicy::tokens_that_fit(const Choices& choices) const {
  std::vector<bool> is_chosen(table_.experts());
  int room = table_.replaceable_slots();
  for (size_t index = 0; index < choices.ids.size(); ++index) {
    if (is_chosen[choices.ids[index]]) continue;
    is_chosen[choices.ids[index]] = true;
    if (--room < 0) return static_cast<int>(index) / choices.top_k;
  }
  return choices.tokens();
}

// A prompt is about to use most experts of the later layers, so it first takes the slots of those it has
// passed.
std::vector<int> CachePolicy::find_victims(const Choices& choices, size_t count) const {
  const auto is_ahead = [&](ExpertId id) {
    return choices.tokens() > most_short_tokens && id.layer > choices.layer;
  };
  const auto is_in_use = [&](ExpertId id) { return id.layer == choices.layer && tokens_of_[id.expert] != 0; };
  std::vector<int> victims;
  table_.find_victims(
      count, [&](ExpertId id) { return !is_ahead(id) && !is_in_use(id); }, victims);
  table_.find_victims(count, is_ahead, victims);
  return victims;
}

// The link and the CPU work at the same time, so the layer takes as long as the slower of them.
size_t CachePolicy::count_worth_copying(const Choices& choices, std::span<const Use> misses,
                                        std::span<const int> victims, const Costs& costs) const {
  const double a_copy = costs.on_link(choices.expert_bytes);
  const double a_sending = costs.to_send(choices.expert_bytes);
  const double a_miss =
      std::min(std::max(a_copy, a_sending), costs.on_host(work_of(choices.of_tokens(0, 1), 1, 1)));
  const double on_gpu = a_copy * static_cast<double>(uses_.size()) / gpu_speedup;
  int64_t host_tokens = tokens_in(misses);
  double saved = 0;
  double least = INFINITY;
  size_t best = 0;
  for (size_t count = 0;; ++count) {
    const HostWork rest = work_of(choices, static_cast<int64_t>(misses.size() - count), host_tokens);
    const auto copies = static_cast<double>(count);
    const double seconds =
        std::max(costs.backlog() + copies * a_copy + on_gpu, copies * a_sending + costs.on_host(rest)) +
        costs.on_link(rest.row_bytes) - saved;
    if (seconds < least) std::tie(least, best) = std::pair(seconds, count);
    if (count == victims.size()) return best;
    host_tokens -= misses[count].tokens;
    const double gain =
        table_.worth_of({choices.layer, misses[count].expert}) - table_.worth_in(victims[count]);
    saved += a_miss * misses_saved * gain;
  }
}

Decision CachePolicy::place(const Choices& choices, const Costs* costs, std::span<int32_t> places) {
  count_uses(choices);
  const int layer = choices.layer;
  Decision decision;
  std::vector<Use> misses;
  for (const Use& use : uses_) {
    if (table_.slot_of({layer, use.expert}) == ExpertTable::none) {
      misses.push_back(use);
    } else {
      ++(layer == layer_ahead_ && is_ahead_[use.expert] ? decision.counts.copied : decision.counts.hits);
    }
  }
  layer_ahead_ = -1;

  // The CPU gets those with the fewest tokens, and of these the ones least worth keeping.
  std::ranges::sort(misses, std::greater(), [&](const Use& use) {
    return std::pair(use.tokens, table_.worth_of({layer, use.expert}));
  });
  const std::vector<int> victims = find_victims(choices, misses.size());
  const size_t copies = costs != nullptr && !victims.empty()
                            ? count_worth_copying(choices, misses, victims, *costs)
                            : victims.size();
  for (size_t index = 0; index < copies; ++index) {
    table_.put({layer, misses[index].expert}, victims[index]);
    decision.fills.push_back({misses[index].expert, victims[index]});
  }
  const std::span<const Use> rest = std::span(misses).subspan(copies);
  decision.host = work_of(choices, std::ssize(rest), tokens_in(rest));
  decision.counts.copied += static_cast<int64_t>(copies);
  decision.counts.computed = std::ssize(rest);
  std::ranges::transform(choices.ids, places.begin(), [&](int32_t expert) {
    return table_.slot_of({layer, expert});
  });
  return decision;
}

std::vector<Fill> CachePolicy::place_ahead(int layer, int experts, int running, size_t count) {
  std::vector<int> missing;
  for (int expert = 0; expert < experts; ++expert) {
    if (table_.slot_of({layer, expert}) == ExpertTable::none) missing.push_back(expert);
  }
  std::ranges::stable_sort(missing, std::greater(), [&](int expert) {
    return table_.worth_of({layer, expert});
  });
  // The running layer may have all slots of those before it, so later layers must give up some more.
  const size_t wanted = std::min(count, missing.size());
  std::vector<int> victims;
  table_.find_victims(
      wanted, [&](ExpertId id) { return id.layer < 0 || (id.layer < layer && id.layer != running); },
      victims);
  table_.find_victims(
      wanted, [&](ExpertId id) { return id.layer > layer && id.layer != running; }, victims);
  if (std::exchange(layer_ahead_, layer) != layer) is_ahead_.assign(is_ahead_.size(), false);
  std::vector<Fill> fills;
  for (size_t index = 0; index < victims.size(); ++index) {
    table_.put({layer, missing[index]}, victims[index]);
    is_ahead_[missing[index]] = true;
    fills.push_back({missing[index], victims[index]});
  }
  return fills;
}

}  // namespace gatefuse::weights
