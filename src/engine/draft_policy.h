// Decides how many drafts pay. It goes by chances and by costs that are known beforehand, and never by a
// clock, so a request that runs alone takes the same steps each time.
#pragma once

#include "engine/job.h"
#include "engine/options.h"

namespace gatefuse::engine {

// A request in a step that only decodes.
struct Candidate {
  Job* job;
  int room;  // the most drafts that it can use
  Draft draft;
};

class DraftPolicy {
 public:
  explicit DraftPolicy(const Setup& setup) : setup_(setup), drafts_(setup.drafts) {}

  void give_drafters(Job& job) const;
  // Gives each the draft that the step should check, which may be empty. True unless all are.
  bool choose(std::span<Candidate> candidates) const;
  // Of the chains that the device should draft after that step.
  int chain_depth(std::span<const Candidate> candidates) const;
  // The chains draw from this many of the first tokens of the vocabulary.
  int shortlist(std::span<const Candidate> candidates) const;

 private:
  double cost(int tokens) const;  // in steps of one token
  int budget(int requests) const;
  Draft best_draft(const Candidate& candidate) const;
  std::vector<int> paying_lengths(std::span<const Candidate> candidates) const;
  int best_depth(std::span<const double> chances, int deepest) const;

  const Setup& setup_;
  const DraftSetup& drafts_;
};

}  // namespace gatefuse::engine
