#include "backends/cpu/schedule.h"

namespace gatefuse::cpu {

Schedule::Schedule(Context& context, int64_t tokens, int64_t top_k, int64_t experts, int64_t first_expert)
    : tokens_(tokens),
      top_k_(top_k),
      experts_(experts),
      first_expert_(first_expert),
      order_(context.arena.take<int32_t>(tokens * top_k)),
      cursors_(context.arena.take<int32_t>(experts)),
      batches_(context.arena.take<Batch>(experts + tokens * top_k / most_batch_slots)) {}

Schedule::Schedule(Context& context, int64_t tokens)
    : tokens_(tokens), batches_(context.arena.take<Batch>(divide_up(tokens, most_batch_slots))) {
  if (!context.planning()) add_batches(0, tokens);
}

// Of about equal size, so that no batch unpacks the weights for only a few slots.
void Schedule::add_batches(int32_t expert, int64_t count) {
  for (int64_t parts = divide_up(count, most_batch_slots); parts > 0; --parts) {
    const int64_t size = std::min(count, round_up(divide_up(count, parts), 4));
    batches_[batch_count_++] = {expert, static_cast<int32_t>(size), filled_slots_};
    filled_slots_ += size;
    count -= size;
  }
}

void Schedule::sort(const Tensor& ids) {
  const auto for_filled_slots = [&](const auto& body) {
    for (int64_t token = 0; token < tokens_; ++token) {
      for (int64_t choice = 0; choice < top_k_; ++choice) {
        const int64_t id = id_at(ids, ids.at(token), choice);
        if (holds(id)) body(token * top_k_ + choice, id - first_expert_);
      }
    }
  };
  std::fill_n(cursors_, experts_, 0);
  for_filled_slots([&](int64_t /*slot*/, int64_t expert) { ++cursors_[expert]; });
  for (int32_t expert = 0; expert < experts_; ++expert) {
    const int32_t count = cursors_[expert];
    cursors_[expert] = static_cast<int32_t>(filled_slots_);
    add_batches(expert, count);
  }
  for_filled_slots(
      [&](int64_t slot, int64_t expert) { order_[cursors_[expert]++] = static_cast<int32_t>(slot); });
}

}  // namespace gatefuse::cpu
