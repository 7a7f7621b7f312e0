// Gives sequences their pages and recurrent states. It works on the host alone: the device learns of it
// through take_changes(), in the order of its stream, so an item may be given away while a queued step still
// uses it.
#pragma once

#include <optional>

#include "state/memory.h"
#include "state/prefix_index.h"

namespace gatefuse::state {

// A sequence is known by its slot, which is its row in the page tables.
class Sequences {
 public:
  Sequences(const Layout& layout, const Sizes& sizes);

  int length(int slot) const { return sequences_[slot].length; }
  int32_t recurrent_state(int slot) const;  // no_item if the model has none
  std::span<const int32_t> items(int slot, size_t pool) const { return sequences_[slot].items[pool]; }
  std::span<const Pool> pools() const { return pools_; }

  // Takes what the longer sequence needs, and evicts idle items for it. If that is not enough, nothing
  // changes.
  [[nodiscard]] bool grow(int slot, int length);
  // Of a sequence that was never shared, or to 0.
  void truncate(int slot, int length);
  Changes take_changes();

  // For drafts.

  // Takes the pages of a longer sequence, as grow() does.
  [[nodiscard]] bool reserve(int slot, int length);
  // Grows it by reserved tokens that may be taken back. In a recurrent model, it gives the items for the
  // states before each of them, for which the pool must have room.
  std::span<const int32_t> try_out(int slot, int tokens);
  // Takes back those past this length. Until then, the sequence may only be emptied.
  void keep(int slot, int length);
  // Recurrent states that nothing uses until the next step is chosen.
  std::vector<int32_t> unused_states(int count);

  // The rest is for sequences that share prefixes.

  // It is valid until anything else is called.
  PrefixIndex::Match find(uint64_t group, std::span<const int32_t> tokens) {
    return index_.find(group, tokens);
  }
  // Starts an empty sequence from the match, unless the pools lack the room for it to reach `length`.
  [[nodiscard]] bool resume(int slot, uint64_t group, const PrefixIndex::Match& match, int length);
  // These two take the sequence's tokens, once the step that computes them is queued. `share` indexes the
  // full pages, and gives back those that no window sees any more.
  void share(int slot, std::span<const int32_t> tokens, bool with_checkpoint);
  void retire(int slot, std::span<const int32_t> tokens);  // empties it, and keeps all its state for others
  void discard(int slot);                                  // empties it, and forgets its whole prefix
  void forget_all() { index_.clear(); }

 private:
  struct Sequence {
    int length = 0;
    // Of each pool: its pages, with no_item for those given back, or its one recurrent state.
    std::vector<std::vector<int32_t>> items;
    PrefixIndex::Node* node = nullptr;  // of its last indexed page
    int indexed_pages = 0;
    int uploaded_pages = 0;
    int reserved = 0;                     // the tokens that it has pages for
    int tried = 0;                        // the last tokens, which may be taken back
    std::vector<int32_t> earlier_states;  // before each of those
  };

  int64_t items_for(size_t pool, int length) const;
  int64_t available(size_t pool) const { return pools_[pool].size() - pools_[pool].used(); }
  int32_t take(size_t pool);
  void release_states(std::span<const int32_t> states);
  int32_t copy_of(size_t pool, int32_t item);
  void index_full_pages(Sequence& sequence, std::span<const int32_t> tokens);
  void index_end(const Sequence& sequence, std::span<const int32_t> tokens, int32_t checkpoint);
  void attach_page(PrefixIndex::Node* node, const Sequence& sequence, int page);

  std::vector<PoolKind> kinds_;
  std::optional<size_t> recurrent_pool_;
  int page_tokens_;
  std::vector<Pool> pools_;
  PrefixIndex index_;
  std::vector<Sequence> sequences_;
  std::vector<int> grown_;  // slots, since the last take_changes()
  Changes changes_;
};

}  // namespace gatefuse::state
