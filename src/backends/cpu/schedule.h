// The scheduler: which slots go with which expert's weights.
#pragma once

#include <span>

#include "backends/cpu/context.h"

namespace gatefuse::cpu {

// Slots of one expert, at positions [first, first + count) of the schedule.
struct Batch {
  int32_t expert;
  int32_t count;
  int64_t first;
};

// Slot number token * top_k + choice, in order of expert and then of number.
class Schedule {
 public:
  // Routed work, which sort() fills in.
  Schedule(Context& context, int64_t tokens, int64_t top_k, int64_t experts, int64_t first_expert = 0);
  // Dense work: each token has one slot, of expert 0.
  Schedule(Context& context, int64_t tokens);

  // Whether the bank has this expert. The slots of other ids are empty, and are left out.
  bool holds(int64_t id) const { return id >= first_expert_ && id < first_expert_ + experts_; }
  void sort(const Tensor& ids);

  std::span<const Batch> batches() const { return {batches_, batch_count_}; }
  int64_t tokens() const { return tokens_; }
  int64_t top_k() const { return top_k_; }
  int64_t mean_expert_slots() const { return tokens_ * top_k_ / experts_; }
  int64_t filled_slots() const { return filled_slots_; }
  int64_t slot(int64_t position) const { return order_ != nullptr ? order_[position] : position; }

 private:
  void add_batches(int32_t expert, int64_t count);

  int64_t tokens_;
  int64_t top_k_ = 1;
  int64_t experts_ = 1;
  int64_t first_expert_ = 0;
  int64_t filled_slots_ = 0;
  int32_t* order_ = nullptr;
  int32_t* cursors_ = nullptr;
  Batch* batches_;
  size_t batch_count_ = 0;
};

}  // namespace gatefuse::cpu
