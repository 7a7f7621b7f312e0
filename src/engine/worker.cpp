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
    if (queued_ && scheduler_.needs_tokens(queued_->batch)) {
      if (!news_.empty()) deliver();
      finish_queued();
    }
  } catch (const Abandoned&) {
    for (const Batch::Share& share : batch.shares) scheduler_.end(share.job, Leaving::withholds);
  } catch (...) {
    fail_running(current_error());
  }
  return true;
}

Results Worker::queue(Batch& batch) {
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
  const bool is_masked = std::ranges::any_of(batch.step.outputs(), &Output::is_masked);
  Results results = is_masked ? draw_masked(batch) : runner_.queue_draws(batch.step);
  runner_.queue_drafts(batch.step);
  return results;
}

// A mask depends on the token before. The first is made while the device computes the logits. With drafts,
// the logits are drawn from again for each one that proves right, so no grammar ever sees a token that is
// taken back.
Results Worker::draw_masked(Batch& batch) {
  finish_queued();
  deliver();
  const auto masked = std::ranges::count_if(batch.step.outputs(), &Output::is_masked);
  masks_.assign(masked * runner_.buffers().sampler.mask_words(), 0);
  const auto is_open = [](const Batch::Share& share) {
    return share.job->is_masked() && counts(share) && !share.is_done;
  };
  while (true) {
    const Guide::Clock::time_point start = Guide::Clock::now();
    upload_masks(batch);
    step_start_ += Guide::Clock::now() - start;
    Results results = runner_.queue_draws(batch.step);
    if (std::ranges::none_of(batch.shares, [&](const auto& share) {
          return is_open(share) && share.taken < share.draft.size();
        }))
      return results;
    results.ready();
    runner_.check_file();
    for (Batch::Share& share : batch.shares) {
      if (is_open(share)) take_draw(share, results);
    }
    if (std::ranges::none_of(batch.shares, is_open)) return results;
  }
}

// Adds the mask of each share's next draw.
void Worker::upload_masks(const Batch& batch) {
  const Sampler& sampler = runner_.buffers().sampler;
  size_t next_row = 0;
  for (const Batch::Share& share : batch.shares) {
    if (!share.draws || !batch.step.outputs()[share.first_draw].is_masked) continue;
    const size_t row = std::exchange(next_row, next_row + 1 + share.draft.size()) + share.taken;
    if (!counts(share) || share.is_done) continue;
    const Job& job = *share.job;
    const std::span<uint32_t> words =
        std::span(masks_).subspan(row * sampler.mask_words(), sampler.mask_words());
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
  Queued done = std::move(*queued_);
  queued_.reset();
  report_progress(done.batch, 1);
  for (Batch::Share& share : done.batch.shares) {
    if (counts(share)) accept(share, done.results);
  }
}

void Worker::accept(Batch::Share& share, const Results& results) {
  for (int output = share.first_output; output < share.first_draw; ++output) {
    if (results.draws.token(output).id == unusable_logits) return meet_unusable_logits(share.job);
  }
  while (share.draws && !share.is_done && counts(share)) take_draw(share, results);
}

void Worker::count_draw(const Batch::Share& share) {
  for (DraftCounts* sums : {&drafts_, &share.job->drafts}) {
    ++(share.taken == 0 ? sums->rounds : sums->accepted_tokens);
    if (share.taken == 0) sums->drafted_tokens += share.draft.size();
  }
}

// The share is done unless this draw is its next draft.
void Worker::take_draw(Batch::Share& share, const Results& results) {
  const JobPointer& job = share.job;
  const int index = share.taken;
  const Token token =
      results.draws.token(share.first_draw + index,
                          job->request.max_tokens != 0 ? job->request.top_log_probabilities : std::nullopt);
  if (job->request.max_tokens != 0) count_draw(share);
  if (token.id == unusable_logits) return meet_unusable_logits(job);
  if (share.taken++ == 0) --job->drawing;
  if (job->request.max_tokens == 0) return end(job, {.ending = Ending::max_tokens});
  if (token.id == nothing_allowed) {
    return end_in_failure(job, {Status::invalid_argument, "the mask and the logit_bias allow no token"},
                          Leaving::withholds);
  }
  const bool is_in_chain = index < share.chain.depth;
  const bool chain_is_right = is_in_chain && reinterpret_cast<const int32_t*>(
                                                 results.drafts.at(index))[share.chain.column] == token.id;
  if (is_in_chain) job->chain_drafter->note(chain_is_right, job->known());
  if (!chain_is_right) share.chain.depth = 0;
  share.is_done = index == share.draft.size() ||
                  !(share.draft.tokens.empty() ? chain_is_right : share.draft.tokens[index] == token.id);
  append(job, token);
  if (share.is_done) scheduler_.settle(*job);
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
  tell(*job, {.tokens = {token}});
  if (Guide* guide = job->request.guide.get()) {
    job->has_slow_guide = guide->usual_delay() > step_duration_;
    guide->note(token.id);
  }
}

// Kernels work on tiles of tokens, so another request's NaN can have reached the prefix that this one shares,
// and that of a wrong draft the tokens before it.
void Worker::meet_unusable_logits(const JobPointer& job) {
  const bool has_excuse = job->has_resumed || job->drafts.drafted_tokens != 0;
  if (!has_excuse || std::exchange(job->avoids_cache, true))
    return end_in_failure(job, {Status::bad_file, unusable_logits_text}, Leaving::spoils);
  ++job->attempt;
  job->drawing = 0;
  scheduler_.put_back(job, Leaving::spoils);
}

void Worker::tell(const Job& job, Update update) {
  update.drafts = job.drafts;
  news_.push_back({job.id, std::move(update)});
}

void Worker::end(const JobPointer& job, Update update) {
  scheduler_.end(job, Leaving::keeps);
  update.logits = std::move(job->logits);
  tell(*job, std::move(update));
}

void Worker::end_in_failure(const JobPointer& job, const Error& error, Leaving leaving) {
  scheduler_.end(job, leaving);
  tell(*job, {.ending = Ending::failed, .status = error.status(), .error = error.what()});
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
  statistics.drafts = drafts_;
  mailbox_.deliver(std::exchange(news_, {}), statistics);
}

}  // namespace gatefuse::engine
