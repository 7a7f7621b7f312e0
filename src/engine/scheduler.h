// Decides which tokens each step takes. It works on the host alone, and on the engine's thread.
#pragma once

#include "engine/job.h"
#include "engine/options.h"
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
    int first_output;
    int end_output;
    bool draws;  // its last output is the job's next token
  };

  Step step;
  std::vector<Share> shares;
  state::Changes changes;

  bool serves(const Job& job) const {
    return std::ranges::any_of(shares, [&](const Share& share) { return share.job.get() == &job; });
  }
};

// The oldest job comes first in everything, and always fits when it is alone. So each job ends in time.
class Scheduler {
 public:
  Scheduler(const state::Layout& layout, const Setup& setup, int64_t vocabulary);

  void add(const JobPointer& job) { waiting_[job->id] = job; }
  JobPointer find(RequestId id) const;  // null if it has ended
  std::vector<JobPointer> running() const;

  // The last batch must have been queued, and all before it must have given their tokens to the jobs.
  Batch next_batch();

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
  void add_share(Batch& batch, const JobPointer& job, int start, int end);
  bool admit(Batch& batch, const JobPointer& job);
  bool preempt_paused(const Batch& batch);
  bool preempt_younger(const Batch& batch, const Job& job);
  void preempt(const JobPointer& job);
  void leave_slot(Job& job, Leaving leaving);

  const Setup& setup_;
  int64_t vocabulary_;
  state::Sequences sequences_;
  std::map<RequestId, JobPointer> waiting_;
  std::map<RequestId, JobPointer> running_;
  std::vector<int> free_slots_;
  Statistics counts_;
};

}  // namespace gatefuse::engine
