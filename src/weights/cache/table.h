// Which expert each slot of a pool holds, and what each expert is worth.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <vector>

namespace gatefuse::weights {

struct ExpertId {
  int layer = -1;  // within the pool
  int expert = -1;
};

// How many tokens of a step chose an expert.
struct Use {
  int expert;
  int tokens;
};

// An expert's worth is the count of its uses, of which each fades with time. That weighs how recently and how
// often it was used in one number, and it goes on counting for experts that are not held.
class ExpertTable {
 public:
  static constexpr int none = -1;

  ExpertTable(int layers, int experts, int slots);

  int experts() const { return experts_; }
  int slots() const { return static_cast<int>(holders_.size()); }
  int slot_of(ExpertId id) const { return entries_[index_of(id)].slot; }
  double worth_of(ExpertId id) const { return entries_[index_of(id)].worth / use_worth_; }
  double worth_in(int slot) const;  // 0 if it is empty

  void note(int layer, std::span<const Use> uses, int tokens);
  // Only the colder half of the slots may be given up, so no step can flush the cache.
  int replaceable_slots() const { return (slots() + 1) / 2; }
  // Appends those whose experts may go, coldest first, until there are `count`. An empty one has layer -1.
  void find_victims(size_t count, const std::function<bool(ExpertId)>& may_go,
                    std::vector<int>& victims) const;
  void put(ExpertId id, int slot);
  void clear();  // the worths stay

 private:
  struct Entry {
    double worth = 0;
    int slot = none;
  };

  size_t index_of(ExpertId id) const { return static_cast<size_t>(id.layer) * experts_ + id.expert; }
  double rank_of(int slot) const {
    return holders_[slot].layer < 0 ? -1 : entries_[index_of(holders_[slot])].worth;
  }
  void rerank(int slot, double old_rank);
  void rank_all();

  int layers_;
  int experts_;
  // Of a use now. It grows, so that the old ones need not shrink and keep their order.
  double use_worth_ = 1;
  std::vector<Entry> entries_;
  std::vector<ExpertId> holders_;
  std::set<std::pair<double, int>> coldest_first_;
};

}  // namespace gatefuse::weights
