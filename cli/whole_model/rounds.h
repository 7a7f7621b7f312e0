// Rounds of drafts on given tokens, for gatefuse and for a peer. Random weights accept no draft, so the
// caller says which tokens a round has, and how many of them it keeps.
#pragma once

#include "engine/draft_setup.h"
#include "engine/runner.h"
#include "state/sequences.h"

namespace gatefuse::cli {

struct Round {
  std::span<const int32_t> tokens;  // the last that was drawn, and the drafts
  int kept = 1;                     // of those
  int32_t next = 0;                 // what the last of those draws
  int depth = 0;                    // of the chain that a head then drafts
};

class Rounds {
 public:
  Rounds() = default;
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  virtual ~Rounds() = default;

  // Starts the one sequence anew, with all these tokens but the last, which counts as drawn.
  virtual void start(std::span<const int32_t> tokens) = 0;
  virtual void plain_step(int32_t token) = 0;  // as if there were no drafter
  virtual void round(const Round& round) = 0;
  virtual void finish() = 0;  // waits for the device
};

// It queues steps as the engine's worker does, and waits where that waits.
class OwnRounds final : public Rounds {
 public:
  OwnRounds(engine::Prepared prepared, Device& device, const weights::Progress& progress);

  void start(std::span<const int32_t> tokens) override;
  void plain_step(int32_t token) override;
  void round(const Round& round) override;
  void finish() override { device_.synchronize(runner_.stream()); }

  engine::Runner& runner() { return runner_; }
  std::vector<int32_t> drafts(int depth);  // of the last round

  int shortlist_parts = 1;
  // With this, masks make the device draw what the round says. Without, it draws freely, and only the host
  // pretends.
  bool forces_draws = false;

 private:
  engine::Step step_of(const Round& round);
  void force_draws(const Round& round);
  void wait_for_step_before(Event ready) { std::exchange(ready_, std::move(ready))(); }

  Device& device_;
  engine::Runner runner_;
  state::Sequences sequences_;
  engine::Sampling greedy_;
  Event ready_ = [] {};
};

}  // namespace gatefuse::cli
