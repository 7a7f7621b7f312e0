#include "weights/cache/table.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gatefuse::weights {
namespace {

// In tokens. bench/expert_policy.py compares the result with other policies.
constexpr double half_life = 16;
// A longer step counts as this many tokens, so a prompt does not outweigh the answers that are under way.
constexpr int most_counted_tokens = 4;
constexpr double largest_use_worth = 1e100;

}  // namespace

ExpertTable::ExpertTable(int layers, int experts, int slots)
    : layers_(layers), experts_(experts), entries_(static_cast<size_t>(layers) * experts), holders_(slots) {
  rank_all();
}

double ExpertTable::worth_in(int slot) const { return std::max(rank_of(slot), 0.0) / use_worth_; }

void ExpertTable::note(int layer, std::span<const Use> uses, int tokens) {
  const double counted = std::min(tokens, most_counted_tokens);
  use_worth_ *= std::exp2(counted / (half_life * layers_));
  if (use_worth_ > largest_use_worth) {
    for (Entry& entry : entries_) entry.worth /= use_worth_;
    use_worth_ = 1;
    rank_all();
  }
  for (const Use& use : uses) {
    Entry& entry = entries_[index_of({layer, use.expert})];
    const double old_worth =
        std::exchange(entry.worth, entry.worth + use_worth_ * use.tokens * counted / tokens);
    if (entry.slot != none) rerank(entry.slot, old_worth);
  }
}

void ExpertTable::find_victims(size_t count, const std::function<bool(ExpertId)>& may_go,
                               std::vector<int>& victims) const {
  auto next = coldest_first_.begin();
  for (int seen = 0; seen < replaceable_slots() && victims.size() < count; ++seen, ++next) {
    if (may_go(holders_[next->second])) victims.push_back(next->second);
  }
}

void ExpertTable::put(ExpertId id, int slot) {
  const double old_rank = rank_of(slot);
  if (const ExpertId old = std::exchange(holders_[slot], id); old.layer >= 0)
    entries_[index_of(old)].slot = none;
  entries_[index_of(id)].slot = slot;
  rerank(slot, old_rank);
}

void ExpertTable::clear() {
  for (Entry& entry : entries_) entry.slot = none;
  std::ranges::fill(holders_, ExpertId{});
  rank_all();
}

void ExpertTable::rerank(int slot, double old_rank) {
  auto node = coldest_first_.extract({old_rank, slot});
  node.value().first = rank_of(slot);
  coldest_first_.insert(std::move(node));
}

void ExpertTable::rank_all() {
  coldest_first_.clear();
  for (int slot = 0; slot < slots(); ++slot) coldest_first_.emplace(rank_of(slot), slot);
}

}  // namespace gatefuse::weights
