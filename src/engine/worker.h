// The engine's thread. It queues each step before it reads the tokens of the one before, so that a GPU never
// waits for the host. A round of drafts must be read before the next can be chosen, and the device drafts
// meanwhile.
#pragma once

#include "engine/runner.h"
#include "engine/scheduler.h"

namespace gatefuse::engine {

class Worker {
 public:
  Worker(Runner& runner, Mailbox& mailbox);

  void run();  // until the mailbox is closed

 private:
  struct Queued {
    Batch batch;
    Results results;
  };

  void take(Mailbox::Mail mail);
  bool advance();  // false if there was nothing to do
  Results queue(Batch& batch);
  Results draw_masked(Batch& batch);
  void upload_masks(const Batch& batch);
  void finish_queued();
  void accept(Batch::Share& share, const Results& results);
  void take_draw(Batch::Share& share, const Results& results);
  void count_draw(const Batch::Share& share);
  void append(const JobPointer& job, const Token& token);
  void meet_unusable_logits(const JobPointer& job);
  void tell(const Job& job, Update update);
  void end(const JobPointer& job, Update update);
  void end_in_failure(const JobPointer& job, const Error& error, Scheduler::Leaving leaving);
  void fail_running(const Error& error);
  void deliver();

  Runner& runner_;
  Mailbox& mailbox_;
  Scheduler scheduler_;
  std::optional<Queued> queued_;
  std::vector<News> news_;
  std::vector<uint32_t> masks_;
  int64_t generated_tokens_ = 0;
  DraftCounts drafts_;
  Guide::Clock::time_point step_start_;
  Guide::Clock::duration step_duration_{};  // of the last one, without the wait for masks
};

}  // namespace gatefuse::engine
