#include "engine/scheduler.h"

#include <algorithm>

namespace gatefuse::engine {
namespace {

// Whether the batch computes a page or more of the job's tokens, which it can then have for nothing.
bool is_worth_waiting_for(const Batch& batch, const Job& job, int cached, int page_tokens) {
  return std::ranges::any_of(batch.shares, [&](const Batch::Share& share) {
    const auto wanted = static_cast<size_t>(cached) + page_tokens;
    return share.end - share.start > 1 && std::cmp_greater_equal(share.end, wanted) &&
           job.resumable().size() >= wanted && share.job->request.cache_group == job.request.cache_group &&
           std::equal(job.tokens.begin(), job.tokens.begin() + wanted, share.job->tokens.begin());
  });
}

}  // namespace

Scheduler::Scheduler(const state::Layout& layout, const Setup& setup, int64_t vocabulary)
    : setup_(setup), vocabulary_(vocabulary), sequences_(layout, setup) {
  for (int slot = setup.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

JobPointer Scheduler::find(RequestId id) const {
  for (const auto* jobs : {&running_, &waiting_}) {
    if (const auto found = jobs->find(id); found != jobs->end()) return found->second;
  }
  return nullptr;
}

std::vector<JobPointer> Scheduler::running() const {
  std::vector<JobPointer> jobs;
  jobs.reserve(running_.size());
  for (const auto& [id, job] : running_) jobs.push_back(job);
  return jobs;
}

Batch Scheduler::next_batch() {
  int decoding = 0;
  for (const auto& [id, job] : running_) {
    const int length = sequences_.length(job->slot);
    const bool with_checkpoint = job->wants_checkpoint(length);
    if (with_checkpoint) job->checkpointed = length;
    sequences_.share(job->slot, job->tokens, with_checkpoint);
    if (can_advance(*job) && remaining(*job) == 1) ++decoding;
  }
  // Those that decode wait for the whole step, so prompts take shorter chunks beside them.
  const int budget = decoding == 0 ? setup_.chunk_tokens : divide_up(setup_.chunk_tokens, 2);
  int for_prompts = std::max(budget - decoding, divide_up(budget, 4));

  Batch batch;
  bool is_short_of_room = false;
  std::vector<JobPointer> delaying;  // they sit out, unless no other job would wait for them
  for (const JobPointer& job : running()) {
    if (job->slot < 0 || !can_advance(*job)) continue;
    const bool decodes = remaining(*job) == 1;
    if (decodes && job->would_delay()) {
      delaying.push_back(job);
      continue;
    }
    const int most = std::min(decodes ? 1 : for_prompts, setup_.chunk_tokens - batch.step.shape().tokens);
    if (most <= 0) continue;
    const int taken = advance(batch, job, most);
    is_short_of_room = is_short_of_room || taken == 0;
    if (!decodes) for_prompts -= taken;
  }
  for (auto next = waiting_.begin(); next != waiting_.end() && !is_short_of_room;) {
    const JobPointer job = next->second;
    const int most = std::min(for_prompts, setup_.chunk_tokens - batch.step.shape().tokens);
    if (most <= 0) break;
    if (!job->is_paused()) {
      if (!admit(batch, job)) break;
      const int taken = advance(batch, job, most);
      is_short_of_room = taken == 0;
      for_prompts -= taken;
    }
    next = waiting_.upper_bound(job->id);
  }
  for (const JobPointer& job : delaying) {
    if (batch.shares.empty() && job->slot >= 0) advance(batch, job, 1);
  }
  if (batch.shares.empty()) return batch;
  batch.changes = sequences_.take_changes();
  ++counts_.steps;
  return batch;
}

// Gives the count of its tokens that the batch took: none, if only older jobs could make room.
int Scheduler::advance(Batch& batch, const JobPointer& job, int most_tokens) {
  const int start = sequences_.length(job->slot);
  const int end = std::min(start + std::min(remaining(*job), most_tokens), job->next_checkpoint(start));
  while (!sequences_.grow(job->slot, end)) {
    if (!preempt_paused(batch) && !preempt_younger(batch, *job)) return 0;
  }
  add_share(batch, job, start, end);
  return end - start;
}

void Scheduler::add_share(Batch& batch, const JobPointer& job, int start, int end) {
  Step& step = batch.step;
  const Request& request = job->request;
  const int32_t recurrent_state = sequences_.recurrent_state(job->slot);
  if (job->drawing != 0) {
    step.add_drawn(job->slot, recurrent_state, start, job->last_output);
  } else {
    step.add(job->slot, recurrent_state, start, std::span(job->tokens).subspan(start, end - start));
  }
  const bool draws = remaining(*job) == 0;
  const int first_output = step.shape().outputs;
  const int first_logits =
      job->answered() == 0 && job->drawing == 0 ? job->prompt_length - request.logit_rows : end;
  for (int position = std::max(start, std::min(first_logits, draws ? end - 1 : end)); position < end;
       ++position) {
    Output output{job->slot, position};
    if (position >= first_logits) output.logits = &job->logits[(position - first_logits) * vocabulary_];
    if (draws && position == end - 1 && request.max_tokens != 0) {
      output.sampling = &request.sampling;
      output.is_masked = request.masker || request.guide;
      output.top_log_probabilities = request.top_log_probabilities;
    }
    job->last_output = step.want(output);
  }
  if (draws) ++job->drawing;
  batch.shares.push_back({job, job->attempt, start, end, first_output, step.shape().outputs, draws});
}

bool Scheduler::admit(Batch& batch, const JobPointer& job) {
  if (job->drawing != 0) return false;
  const uint64_t group = job->request.cache_group;
  state::PrefixIndex::Match match;
  while (true) {
    if (!free_slots_.empty()) {
      match = sequences_.find(group, job->resumable());
      if (is_worth_waiting_for(batch, *job, match.length, setup_.page_tokens)) return false;
      if (sequences_.resume(free_slots_.back(), group, match, job->known())) break;
    }
    if (!preempt_paused(batch)) return false;
  }
  job->slot = free_slots_.back();
  free_slots_.pop_back();
  running_.insert(waiting_.extract(job->id));
  job->has_tables = false;
  job->has_resumed = job->has_resumed || match.length != 0;
  if (setup_.checkpoints != 0) job->choose_checkpoints(match.length, match.known, setup_.page_tokens);
  if (!std::exchange(job->has_started, true)) {
    job->signals->read_tokens = job->signals->cached_tokens = match.length;
    counts_.prompt_tokens += job->prompt_length;
    counts_.cached_tokens += match.length;
  }
  return true;
}

bool Scheduler::preempt_paused(const Batch& batch) {
  const auto paused = std::ranges::find_if(
      running_, [&](const auto& entry) { return entry.second->is_paused() && !batch.serves(*entry.second); });
  if (paused == running_.end()) return false;
  preempt(JobPointer(paused->second));
  return true;
}

bool Scheduler::preempt_younger(const Batch& batch, const Job& job) {
  for (auto entry = running_.rbegin(); entry->first > job.id; ++entry) {
    if (batch.serves(*entry->second)) continue;
    preempt(JobPointer(entry->second));
    return true;
  }
  return false;
}

void Scheduler::preempt(const JobPointer& job) {
  ++counts_.preemptions;
  put_back(job, Leaving::keeps);
}

void Scheduler::leave_slot(Job& job, Leaving leaving) {
  if (job.slot < 0) return;
  if (leaving == Leaving::keeps) sequences_.retire(job.slot, job.tokens);
  if (leaving == Leaving::withholds) sequences_.truncate(job.slot, 0);
  if (leaving == Leaving::spoils) sequences_.discard(job.slot);
  free_slots_.push_back(std::exchange(job.slot, -1));
  running_.erase(job.id);
}

void Scheduler::put_back(const JobPointer& job, Leaving leaving) {
  leave_slot(*job, leaving);
  add(job);
}

void Scheduler::end(const JobPointer& job, Leaving leaving) {
  job->has_ended = true;
  leave_slot(*job, leaving);
  waiting_.erase(job->id);
}

Statistics Scheduler::statistics() const {
  Statistics statistics = counts_;
  statistics.running = static_cast<int>(running_.size());
  statistics.waiting = static_cast<int>(waiting_.size());
  for (const state::Pool& pool : sequences_.pools()) {
    statistics.pages += pool.size();
    statistics.used_pages += pool.used();
    statistics.cached_pages += pool.idle();
  }
  return statistics;
}

}  // namespace gatefuse::engine
