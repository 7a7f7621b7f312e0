#include "engine/worker.h"

#include <utility>

namespace gatefuse::engine {
namespace {

using Leaving = Scheduler::Leaving;

// Stops a step that nobody waits for.
struct Abandoned : std::exception {};

bool counts(const Batch::Share& share) {
  return !share.job->has_ended && share.attempt == share.job->attempt;
}

void report_progress(const Batch& batch, double done) {
  for (const auto& share : batch.shares) {
    const int read =
        std::min(share.start + static_cast<int>(done * (share.end - share.start)), share.job->prompt_length);
    std::atomic<int>& shown = share.job->signals->read_tokens;
    if (read > shown) shown = read;
  }
}

// Of the exception that is being handled.
Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {Status::out_of_memory, "the host is out of memory"};
  } catch (const std::exception& error) {
    return {Status::internal, error.what()};
  } catch (...) {
    return {Status::internal, "an unknown exception"};
  }
}

}  // namespace

Worker::Worker(Runner& runner, Mailbox& mailbox)
    : runner_(runner),
      mailbox_(mailbox),
      scheduler_(runner.model().state, runner.setup(), runner.model().vocabulary()) {
  deliver();
}

void Worker::run() {
  for (bool is_idle = true;;) {
    Mailbox::Mail mail = mailbox_.collect(is_idle);
    if (mail.is_closed) return;
    take(std::move(mail));
    is_idle = !advance();
    deliver();
  }
}

void Worker::take(Mailbox::Mail mail) {
  for (Submission& submission : mail.submitted) {
    const auto job = std::make_shared<Job>(std::move(submission));
    scheduler_.add(job);
    try {
      job->logits.resize(job->request.logit_rows * runner_.model().vocabulary());
    } catch (const std::bad_alloc&) {
      end_in_failure(job, current_error(), Leaving::withholds);
    }
  }
  for (const RequestId id : mail.cancelled) {
    if (const JobPointer job = scheduler_.find(id)) scheduler_.end(job, Leaving::keeps);
  }
}

bool Worker::advance() {
  const int64_t preemptions = scheduler_.statistics().preemptions;
  Batch batch = scheduler_.next_batch();
  if (batch.shares.empty() && !queued_) return scheduler_.statistics().preemptions != preemptions;
  try {
    std::optional<Results> results;
    if (!batch.shares.empty()) results = queue(batch);
    finish_queued();
    if (results) queued_ = {std::move(batch), std::move(*results)};
    // Where the host computes, the step is done by now.
    if (runner_.computes_on_host()) finish_queued();
  } catch (const Abandoned&) {
    for (const Batch::Share& share : batch.shares) scheduler_.end(share.job, Leaving::withholds);
  } catch (...) {
    fail_running(current_error());
  }
  return true;
}

Results Worker::queue(const Batch& batch) {
  for (const Batch::Share& share : batch.shares) {
    Job& job = *share.job;
    if (!std::exchange(job.has_tables, true))
      runner_.buffers().sampler.begin(job.slot, job.request.sampling, job.prompt(), job.answer(),
                                      runner_.uploads());
  }
  runner_.queue_pass(batch.step, batch.changes, [&](double done) {
    report_progress(batch, done);
    if (std::ranges::all_of(batch.shares,
                            [](const auto& share) { return share.job->signals->cancelled.load(); }))
      throw Abandoned();
  });
  if (std::ranges::any_of(batch.step.outputs(), &Output::is_masked)) {
    // A mask depends on the token before, and is made while the device computes the logits.
    finish_queued();
    deliver();
    const Guide::Clock::time_point start = Guide::Clock::now();
    upload_masks(batch);
    step_start_ += Guide::Clock::now() - start;
  }
  return runner_.queue_draws(batch.step);
}

void Worker::upload_masks(const Batch& batch) {
  const Sampler& sampler = runner_.buffers().sampler;
  masks_.clear();
  for (const Batch::Share& share : batch.shares) {
    if (!share.draws || !batch.step.outputs()[share.end_output - 1].is_masked) continue;
    masks_.resize(masks_.size() + sampler.mask_words());
    if (!counts(share)) continue;
    const Job& job = *share.job;
    const std::span<uint32_t> words = std::span(masks_).last(sampler.mask_words());
    try {
      if (job.request.guide) {
        job.request.guide->read(words, job.signals->cancelled);
      } else {
        job.request.masker(job.answer(), words);
      }
    } catch (...) {
      end_in_failure(share.job, current_error(), Leaving::keeps);
    }
  }
  sampler.set_masks(masks_, runner_.uploads());
}

void Worker::finish_queued() {
  if (!queued_) return;
  queued_->results.ready();
  const Guide::Clock::time_point now = Guide::Clock::now();
  step_duration_ = now - std::exchange(step_start_, now);
  runner_.check_file();
  const Queued done = std::move(*queued_);
  queued_.reset();
  report_progress(done.batch, 1);
  for (const Batch::Share& share : done.batch.shares) {
    if (counts(share)) accept(share, done.results.draws);
  }
}

void Worker::accept(const Batch::Share& share, const Draws& draws) {
  const JobPointer& job = share.job;
  for (int output = share.first_output; output < share.end_output; ++output) {
    if (draws.token(output).id == unusable_logits) return meet_unusable_logits(job);
  }
  if (!share.draws) return;
  --job->drawing;
  if (job->request.max_tokens == 0) return end(job, {.ending = Ending::max_tokens});
  const Token token = draws.token(share.end_output - 1, job->request.top_log_probabilities);
  if (token.id != nothing_allowed) return append(job, token);
  end_in_failure(job, {Status::invalid_argument, "the mask and the logit_bias allow no token"},
                 Leaving::withholds);
}

void Worker::append(const JobPointer& job, const Token& token) {
  // The step that is queued may already have taken it, so even an end token is part of the state.
  job->tokens.push_back(token.id);
  if (std::ranges::binary_search(job->request.end_tokens, token.id))
    return end(job, {.ending = Ending::end_token});
  ++generated_tokens_;
  if (job->answered() == job->request.max_tokens)
    return end(job, {.tokens = {token}, .ending = Ending::max_tokens});
  if (job->known() > runner_.setup().context) return end(job, {.tokens = {token}, .ending = Ending::context});
  news_.push_back({job->id, {.tokens = {token}}});
  if (Guide* guide = job->request.guide.get()) {
    job->has_slow_guide = guide->usual_delay() > step_duration_;
    guide->note(token.id);
  }
}

// Kernels work on tiles of tokens, so another request's NaN can have reached the prefix that this one shares.
void Worker::meet_unusable_logits(const JobPointer& job) {
  if (!job->has_resumed || std::exchange(job->avoids_cache, true))
    return end_in_failure(job, {Status::bad_file, unusable_logits_text}, Leaving::spoils);
  ++job->attempt;
  job->drawing = 0;
  scheduler_.put_back(job, Leaving::spoils);
}

void Worker::end(const JobPointer& job, Update update) {
  scheduler_.end(job, Leaving::keeps);
  update.logits = std::move(job->logits);
  news_.push_back({job->id, std::move(update)});
}

void Worker::end_in_failure(const JobPointer& job, const Error& error, Leaving leaving) {
  scheduler_.end(job, leaving);
  news_.push_back({job->id, {.ending = Ending::failed, .status = error.status(), .error = error.what()}});
}

// Nothing on the device can be trusted. Those that wait will find out for themselves whether it still works.
void Worker::fail_running(const Error& error) {
  std::vector<JobPointer> jobs = scheduler_.running();
  if (queued_) {
    for (const Batch::Share& share : queued_->batch.shares) jobs.push_back(share.job);
  }
  queued_.reset();
  for (const JobPointer& job : jobs) {
    if (!job->has_ended) end_in_failure(job, error, Leaving::withholds);
  }
  scheduler_.forget_cache();
}

void Worker::deliver() {
  Statistics statistics = scheduler_.statistics();
  statistics.replayed_steps = runner_.replayed_steps();
  statistics.generated_tokens = generated_tokens_;
  const weights::CacheCounts experts = runner_.expert_counts();
  statistics.expert_hits = experts.hits;
  statistics.experts_copied = experts.copied;
  statistics.experts_on_cpu = experts.computed;
  mailbox_.deliver(std::exchange(news_, {}), statistics);
}

}  // namespace gatefuse::engine
