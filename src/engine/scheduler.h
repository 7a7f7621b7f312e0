// Decides which tokens each step takes. It works on the host alone, and on the engine's thread.
#pragma once

#include "engine/draft_policy.h"
#include "engine/step.h"
#include "state/sequences.h"

namespace gatefuse::engine {

using JobPointer = std::shared_ptr<Job>;

// A step, with the jobs that it serves.
struct Batch {
  struct Share {
    JobPointer job;
    int attempt;
    int start;  // the positions of its tokens
    int end;
    bool draws;  // its last token gives the job's next one
    int first_output = 0;
    int first_draw = 0;  // the outputs from this one on are drawn from, one for the last token and each draft
    Draft draft;         // which follows the end
    ChainDrafter::Chain chain;  // that the step before has left for it, whether or not that is its draft

    // While its draws are taken:
    int taken = 0;
    bool is_done = false;
  };

  Step step;
  std::vector<Share> shares;
  state::Changes changes;
  int tokens = 0;          // without drafts
  bool may_draft = false;  // its jobs all decode, and are few enough

  bool serves(const Job& job) const {
    return std::ranges::any_of(shares, [&](const Share& share) { return share.job.get() == &job; });
  }
};

// The oldest job comes first in everything, and always fits when it is alone. So each job ends in time.
class Scheduler {
 public:
  Scheduler(const state::Layout& layout, const Setup& setup, int64_t vocabulary);

  void add(const JobPointer& job);
  JobPointer find(RequestId id) const;  // null if it has ended
  std::vector<JobPointer> running() const;

  // The last batch must have been queued, and all before it must have given their tokens to the jobs.
  Batch next_batch();
  // Whether the next batch must wait for the tokens of this one too: it has drafts, or the next should have
  // some.
  bool needs_tokens(const Batch& batch) const;
  // Takes back the drafts that are not among the job's tokens by now.
  void settle(const Job& job);

  // What becomes of a job's state.
  enum class Leaving {
    keeps,      // it serves later jobs
    withholds,  // its last step was not computed
    spoils,     // its whole prefix is suspect
  };
  void end(const JobPointer& job, Leaving leaving);
  void put_back(const JobPointer& job, Leaving leaving);  // it will be computed again
  void forget_cache() { sequences_.forget_all(); }

  Statistics statistics() const;

 private:
  int remaining(const Job& job) const { return job.known() + job.drawing - sequences_.length(job.slot); }
  bool can_advance(const Job& job) const { return !job.is_paused() && !job.is_about_to_end(setup_.context); }
  int advance(Batch& batch, const JobPointer& job, int most_tokens);
  std::vector<Candidate> candidates_of(const Batch& batch) const;
  Chains add_drafts(Batch& batch);
  void add_tokens(Step& step, const Batch::Share& share);
  void add_outputs(Step& step, Batch::Share& share) const;
  void make_step(Batch& batch);
  bool admit(Batch& batch, const JobPointer& job);
  bool preempt_paused(const Batch& batch);
  bool preempt_younger(const Batch& batch, const Job& job);
  void preempt(const JobPointer& job);
  void leave_slot(Job& job, Leaving leaving);

  const Setup& setup_;
  int64_t vocabulary_;
  state::Sequences sequences_;
  DraftPolicy policy_{setup_};
  std::vector<std::shared_ptr<ChainDrafter>> chained_;  // by the columns of the device's table of drafts
  std::map<RequestId, JobPointer> waiting_;
  std::map<RequestId, JobPointer> running_;
  std::vector<int> free_slots_;
  Statistics counts_;
};

}  // namespace gatefuse::engine
