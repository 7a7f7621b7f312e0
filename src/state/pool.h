// Counts who uses the items of one pool, and which of the unused ones are worth keeping.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace gatefuse::state {

inline constexpr int32_t no_item = -1;

// An item is free, used by sequences, or idle: used by none, but kept for the prefix index.
class Pool {
 public:
  explicit Pool(int64_t items) : size_(items) {}

  int64_t size() const { return size_; }
  int64_t used() const { return std::ssize(items_) - std::ssize(free_) - idle(); }
  int64_t idle() const { return std::ssize(idle_); }
  bool has_free() const { return used() + idle() < size_; }
  int32_t oldest_idle() const { return idle_.empty() ? no_item : idle_.front(); }

  // A free item, with one user. Those that were used before come first, so that untouched memory stays so.
  int32_t take();
  void hold(int32_t item);
  void release(int32_t item);
  void set_kept(int32_t item, bool kept);

 private:
  struct Item {
    int users = 0;
    bool kept = false;
    std::list<int32_t>::iterator place;  // in idle_
  };

  int64_t size_;
  std::vector<Item> items_;  // those that were ever taken
  std::vector<int32_t> free_;
  std::list<int32_t> idle_;  // the least recently used first
};

}  // namespace gatefuse::state
