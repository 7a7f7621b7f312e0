#include "state/sequences.h"

#include <algorithm>
#include <utility>

#include "base/portable.h"

namespace gatefuse::state {

Sequences::Sequences(const Layout& layout, const Sizes& sizes)
    : kinds_(layout.pools),
      page_tokens_(sizes.page_tokens),
      pools_(sizes.items.begin(), sizes.items.end()),
      index_(kinds_, pools_, page_tokens_),
      sequences_(sizes.sequences, {.items = std::vector<std::vector<int32_t>>(kinds_.size())}) {
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    if (kinds_[pool].is_recurrent) recurrent_pool_ = pool;
  }
}

int32_t Sequences::recurrent_state(int slot) const {
  return recurrent_pool_ ? sequences_[slot].items[*recurrent_pool_].front() : no_item;
}

int64_t Sequences::items_for(size_t pool, int length) const {
  return kinds_[pool].is_recurrent ? std::min(length, 1) : divide_up(length, page_tokens_);
}

int32_t Sequences::take(size_t pool) {
  if (!pools_[pool].has_free()) index_.forget(pool, pools_[pool].oldest_idle());
  return pools_[pool].take();
}

// If the item is the last one that can be evicted, it serves as its own copy.
int32_t Sequences::copy_of(size_t pool, int32_t item) {
  pools_[pool].hold(item);
  pools_[pool].release(item);
  const int32_t copy = take(pool);
  if (copy != item) changes_.copies.push_back({pool, copy, item});
  return copy;
}

bool Sequences::grow(int slot, int length) {
  if (!reserve(slot, length)) return false;
  sequences_[slot].length = length;
  return true;
}

bool Sequences::reserve(int slot, int length) {
  Sequence& sequence = sequences_[slot];
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    if (items_for(pool, length) - std::ssize(sequence.items[pool]) > available(pool)) return false;
  }
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    while (std::ssize(sequence.items[pool]) < items_for(pool, length))
      sequence.items[pool].push_back(take(pool));
  }
  sequence.reserved = std::max(sequence.reserved, length);
  changes_.longest = std::max(changes_.longest, length);
  grown_.push_back(slot);
  return true;
}

void Sequences::release_states(std::span<const int32_t> states) {
  for (const int32_t state : states) pools_[recurrent_pool_.value()].release(state);
}

std::span<const int32_t> Sequences::try_out(int slot, int tokens) {
  Sequence& sequence = sequences_[slot];
  sequence.length += tokens;
  sequence.tried = tokens;
  for (int token = 0; recurrent_pool_ && token < tokens; ++token)
    sequence.earlier_states.push_back(take(*recurrent_pool_));
  return sequence.earlier_states;
}

void Sequences::keep(int slot, int length) {
  Sequence& sequence = sequences_[slot];
  const int dropped = std::clamp(sequence.length - length, 0, std::exchange(sequence.tried, 0));
  sequence.length -= dropped;
  if (recurrent_pool_ && dropped != 0)
    std::swap(sequence.items[*recurrent_pool_].front(), *(sequence.earlier_states.end() - dropped));
  release_states(std::exchange(sequence.earlier_states, {}));
}

std::vector<int32_t> Sequences::unused_states(int count) {
  std::vector<int32_t> states(count);
  for (int32_t& state : states) state = take(recurrent_pool_.value());
  release_states(states);
  return states;
}

void Sequences::truncate(int slot, int length) {
  Sequence& sequence = sequences_[slot];
  keep(slot, sequence.length);
  // From the end, so that a prefix is evicted after what follows it.
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    for (std::vector<int32_t>& items = sequence.items[pool]; std::ssize(items) > items_for(pool, length);
         items.pop_back()) {
      if (items.back() != no_item) pools_[pool].release(items.back());
    }
  }
  sequence.length = sequence.reserved = length;
  sequence.uploaded_pages = std::min(sequence.uploaded_pages, divide_up(length, page_tokens_));
  sequence.indexed_pages = 0;
  if (sequence.node != nullptr) index_.leave(std::exchange(sequence.node, nullptr));
}

Changes Sequences::take_changes() {
  for (const int slot : std::exchange(grown_, {})) {
    Sequence& sequence = sequences_[slot];
    const int first = std::exchange(sequence.uploaded_pages, divide_up(sequence.reserved, page_tokens_));
    for (size_t pool = 0; first < sequence.uploaded_pages && pool < kinds_.size(); ++pool) {
      const std::vector<int32_t>& pages = sequence.items[pool];
      if (!kinds_[pool].is_recurrent)
        changes_.tables.push_back({pool, slot, first, {pages.begin() + first, pages.end()}});
    }
  }
  return std::exchange(changes_, {});
}

bool Sequences::resume(int slot, uint64_t group, const PrefixIndex::Match& match, int length) {
  Sequence& sequence = sequences_[slot];
  const int full_pages = match.length / page_tokens_;
  bool has_room = true;
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    std::vector<int32_t>& items = sequence.items[pool];
    if (!kinds_[pool].is_recurrent) {
      items.assign(index_.first_seen_page(pool, match.length), no_item);
      while (std::ssize(items) < full_pages) {
        items.push_back(match.path[items.size()]->items[pool]);
        pools_[pool].hold(items.back());
      }
    }
    // A window never holds the whole length at once.
    const int64_t needed = kinds_[pool].window != 0 ? 1 : items_for(pool, length) - std::ssize(items);
    has_room = has_room && needed <= available(pool);
  }
  if (!has_room) {
    truncate(slot, 0);
    return false;
  }
  sequence.node = full_pages == 0 ? index_.visit_root(group) : PrefixIndex::visit(match.path[full_pages - 1]);
  sequence.indexed_pages = full_pages;
  sequence.length = sequence.reserved = match.length;
  if (match.length == 0) return true;
  // What the sequence will write to must be its own. Making room may free the node.
  const std::vector<int32_t> last_items = match.path.back()->items;
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    std::vector<int32_t>& items = sequence.items[pool];
    if (std::ssize(items) < items_for(pool, match.length)) items.push_back(copy_of(pool, last_items[pool]));
  }
  return true;
}

void Sequences::attach_page(PrefixIndex::Node* node, const Sequence& sequence, int page) {
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    if (!kinds_[pool].is_recurrent && sequence.items[pool][page] != no_item)
      index_.attach(node, pool, sequence.items[pool][page]);
  }
}

void Sequences::index_full_pages(Sequence& sequence, std::span<const int32_t> tokens) {
  for (int& page = sequence.indexed_pages; page < sequence.length / page_tokens_; ++page) {
    PrefixIndex::Node* node =
        index_.visit_child(sequence.node, tokens.subspan(page * page_tokens_, page_tokens_));
    attach_page(node, sequence, page);
    index_.leave(std::exchange(sequence.node, node));
  }
}

// The sequence may go on writing to its last page, since others copy it and trust only the node's tokens.
void Sequences::index_end(const Sequence& sequence, std::span<const int32_t> tokens, int32_t checkpoint) {
  const int rest = sequence.length % page_tokens_;
  PrefixIndex::Node* node =
      rest == 0 ? PrefixIndex::visit(sequence.node)
                : index_.visit_child(sequence.node, tokens.subspan(sequence.length - rest, rest));
  if (rest != 0) attach_page(node, sequence, sequence.indexed_pages);
  if (recurrent_pool_) index_.attach(node, *recurrent_pool_, checkpoint);
  index_.leave(node);
}

void Sequences::share(int slot, std::span<const int32_t> tokens, bool with_checkpoint) {
  Sequence& sequence = sequences_[slot];
  index_full_pages(sequence, tokens);
  if (const auto pool = recurrent_pool_;
      with_checkpoint && pool && sequence.length != 0 && available(*pool) != 0) {
    const int32_t checkpoint = copy_of(*pool, recurrent_state(slot));
    index_end(sequence, tokens, checkpoint);
    pools_[*pool].release(checkpoint);
  }
  for (size_t pool = 0; pool < kinds_.size(); ++pool) {
    std::vector<int32_t>& pages = sequence.items[pool];
    const int end = index_.first_seen_page(pool, sequence.length);
    int page = end;
    while (page > 0 && pages[page - 1] != no_item) --page;
    for (; page < end; ++page) pools_[pool].release(std::exchange(pages[page], no_item));
  }
}

void Sequences::retire(int slot, std::span<const int32_t> tokens) {
  Sequence& sequence = sequences_[slot];
  index_full_pages(sequence, tokens);
  if (sequence.length != 0) index_end(sequence, tokens, recurrent_state(slot));
  truncate(slot, 0);
}

void Sequences::discard(int slot) {
  index_.forget_path(sequences_[slot].node);
  truncate(slot, 0);
}

}  // namespace gatefuse::state
