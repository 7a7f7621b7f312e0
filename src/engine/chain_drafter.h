// The host's side of a head or a draft model. The device runs it right after a step, each draft from the one
// before, and keeps that chain for the next step.
#pragma once

#include <algorithm>

#include "engine/drafter.h"

namespace gatefuse::engine {

class ChainDrafter final : public Drafter {
 public:
  struct Chain {
    int depth = 0;
    int column = 0;  // in the device's table of drafts
  };

  Draft propose(std::span<const int32_t> /*text*/, int most) override {
    Draft draft;
    for (double all = chance(); draft.size() < std::min(most, chain.depth); all *= chance())
      draft.chances.push_back(all);
    return draft;
  }

  double chance() const { return tally_.chance(); }  // of a draft that follows right ones
  // The host learns this of every chain, whether or not a step has checked it.
  void note(bool was_right, int length) {
    tally_.note(was_right);
    pause_ = was_right ? 0 : std::min(2 * pause_ + 1, longest_pause);
    next_trial_ = length + pause_ / 2;
  }
  // While drafts do not pay, single ones are made ever more seldom, to see whether that has changed.
  bool wants_trial(int length) const { return length >= next_trial_; }
  void begin(Chain queued, int length) {
    constexpr int steps_to_learn = 3;
    chain = queued;
    next_trial_ = length + steps_to_learn;
  }

  Chain chain;  // that the last step has left

 private:
  static constexpr int longest_pause = 127;

  Tally tally_{0.1, 1};
  int pause_ = 0;
  int next_trial_ = 0;
};

}  // namespace gatefuse::engine
