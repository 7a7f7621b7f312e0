// Decides for each layer of a step which of its missing experts are copied in, and which the CPU computes.
#pragma once

#include "weights/cache/costs.h"
#include "weights/cache/table.h"

namespace gatefuse::weights {

// An expert counts once in each step that uses it.
struct CacheCounts {
  int64_t hits = 0;
  int64_t copied = 0;
  int64_t computed = 0;  // on the CPU

  CacheCounts& operator+=(const CacheCounts& more) {
    hits += more.hits;
    copied += more.copied;
    computed += more.computed;
    return *this;
  }
  bool operator==(const CacheCounts&) const = default;
};

struct Fill {
  int expert;
  int slot;
};

// What a layer's router chose.
struct Choices {
  int layer;  // within the pool
  std::span<const int32_t> ids;
  int top_k;
  int64_t expert_bytes;
  int64_t row_bytes;  // of one token's sums

  int tokens() const { return static_cast<int>(ids.size()) / top_k; }
  Choices of_tokens(int first, int count) const;
};

struct Decision {
  std::vector<Fill> fills;  // which the table takes as made
  HostWork host;
  CacheCounts counts;
};

// The policy of one pool.
class CachePolicy {
 public:
  // More tokens than these are taken to be a prompt.
  static constexpr int most_short_tokens = 32;

  CachePolicy(int layers, int experts, int slots);

  const ExpertTable& table() const { return table_; }
  void clear();

  void note(const Choices& choices);  // once for each layer of a step, before it is placed
  // How many of the first tokens can do without the CPU, whatever the pool holds.
  int tokens_that_fit(const Choices& choices) const;
  // Writes each choice's slot, or -1 if it is left to the CPU. Without costs, all that fit are copied.
  Decision place(const Choices& choices, const Costs* costs, std::span<int32_t> places);
  // The missing experts of a layer that it most likely needs. `running` is the pool's layer in use, or -1.
  std::vector<Fill> place_ahead(int layer, int experts, int running, size_t count);

 private:
  void count_uses(const Choices& choices);
  std::vector<int> find_victims(const Choices& choices, size_t count) const;
  size_t count_worth_copying(const Choices& choices, std::span<const Use> misses,
                             std::span<const int> victims, const Costs& costs) const;

  ExpertTable table_;
  // Of the latest choices:
  std::vector<Use> uses_;
  std::vector<int> tokens_of_;  // each expert
  // What place_ahead() brought, which counts as copied when it is used.
  int layer_ahead_ = -1;
  std::vector<bool> is_ahead_;
};

}  // namespace gatefuse::weights
