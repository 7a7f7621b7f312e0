#include "state/pool.h"

namespace gatefuse::state {

int32_t Pool::take() {
  if (free_.empty()) {
    free_.push_back(static_cast<int32_t>(items_.size()));
    items_.emplace_back();
  }
  const int32_t item = free_.back();
  free_.pop_back();
  items_[item].users = 1;
  return item;
}

void Pool::hold(int32_t item) {
  if (items_[item].users++ == 0) idle_.erase(items_[item].place);
}

void Pool::release(int32_t item) {
  Item& own = items_[item];
  if (--own.users != 0) return;
  if (own.kept) {
    own.place = idle_.insert(idle_.end(), item);
  } else {
    free_.push_back(item);
  }
}

void Pool::set_kept(int32_t item, bool kept) {
  hold(item);
  items_[item].kept = kept;
  release(item);
}

}  // namespace gatefuse::state
