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

void Scheduler::add(const JobPointer& job) {
  policy_.give_drafters(*job);
  waiting_[job->id] = job;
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
    const int most = std::min(decodes ? 1 : for_prompts, setup_.chunk_tokens - batch.tokens);
    if (most <= 0) continue;
    const int taken = advance(batch, job, most);
    is_short_of_room = is_short_of_room || taken == 0;
    if (!decodes) for_prompts -= taken;
  }
  for (auto next = waiting_.begin(); next != waiting_.end() && !is_short_of_room;) {
    const JobPointer job = next->second;
    const int most = std::min(for_prompts, setup_.chunk_tokens - batch.tokens);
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
  make_step(batch);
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
  batch.shares.push_back({job, job->attempt, start, end, remaining(*job) == 0});
  batch.tokens += end - start;
  return end - start;
}

std::vector<Candidate> Scheduler::candidates_of(const Batch& batch) const {
  std::vector<Candidate> candidates;
  candidates.reserve(batch.shares.size());
  for (const Batch::Share& share : batch.shares)
    candidates.push_back({share.job.get(), share.job->draft_room(share.end, setup_.context)});
  return candidates;
}

bool Scheduler::needs_tokens(const Batch& batch) const {
  if (batch.step.shape().has_drafts) return true;
  if (!batch.may_draft) return false;
  std::vector<Candidate> candidates = candidates_of(batch);
  return policy_.choose(candidates);
}

// Drafts take only pages that no job needs, so they never cause a preemption in their own step.
Chains Scheduler::add_drafts(Batch& batch) {
  std::vector<Candidate> candidates = candidates_of(batch);
  if (std::ranges::all_of(candidates, [](const Candidate& one) { return one.job->drawing == 0; }))
    policy_.choose(candidates);
  int depth = policy_.chain_depth(candidates);
  for (size_t index = 0; index < candidates.size(); ++index) {
    Batch::Share& share = batch.shares[index];
    const int slot = share.job->slot;
    if (sequences_.reserve(slot, share.end + candidates[index].draft.size()))
      share.draft = candidates[index].draft;
    const int end = share.end + share.draft.size();
    depth = std::min(depth, setup_.context - end);
    if (!sequences_.reserve(slot, end + depth)) depth = 0;
  }
  return {depth, depth != 0 ? policy_.shortlist(candidates) : 0};
}

void Scheduler::add_tokens(Step& step, const Batch::Share& share) {
  const Job& job = *share.job;
  const int32_t recurrent_state = sequences_.recurrent_state(job.slot);
  if (job.drawing != 0) return step.add_drawn(job.slot, recurrent_state, share.start, job.last_output);
  step.add(job.slot, recurrent_state, share.start,
           std::span(job.tokens).subspan(share.start, share.end - share.start));
  if (!share.draws) return step.follow_with(job.tokens[share.end]);

  std::vector<int32_t> drafts = share.draft.tokens;
  drafts.resize(share.draft.size());
  step.add_drafts(drafts, sequences_.try_out(job.slot, share.draft.size()));
  for (int index = 0; share.draft.tokens.empty() && index < share.draft.size(); ++index)
    step.carry_draft(index, index * static_cast<int>(chained_.size()) + share.chain.column);
}

void Scheduler::add_outputs(Step& step, Batch::Share& share) const {
  Job& job = *share.job;
  const Request& request = job.request;
  const int end = share.end + share.draft.size();
  const int first_logits =
      job.answered() == 0 && job.drawing == 0 ? job.prompt_length - request.logit_rows : end;
  const int first_drawn = share.draws ? share.end - 1 : end;
  share.first_output = step.shape().outputs;
  for (int position = std::max(share.start, std::min(first_logits, first_drawn)); position < end;
       ++position) {
    Output output{job.slot, position};
    if (position >= first_logits) output.logits = &job.logits[(position - first_logits) * vocabulary_];
    if (position >= first_drawn && request.max_tokens != 0) {
      output.sampling = &request.sampling;
      output.is_masked = job.is_masked();
      output.top_log_probabilities = request.top_log_probabilities;
      output.drafts = position - first_drawn;
    }
    job.last_output = step.want(output);
  }
  share.first_draw = step.shape().outputs - (end - first_drawn);
  if (share.draws) ++job.drawing;
}

void Scheduler::make_step(Batch& batch) {
  batch.may_draft =
      std::ssize(batch.shares) <= most_round_requests &&
      std::ranges::all_of(batch.shares, [](const Batch::Share& share) {
        return share.draws && share.end == share.start + 1 && share.start >= share.job->prompt_length;
      });
  Chains chains = batch.may_draft ? add_drafts(batch) : Chains();
  for (Batch::Share& share : batch.shares) {
    if (share.job->chain_drafter) share.chain = share.job->chain_drafter->chain;
    add_tokens(batch.step, share);
    add_outputs(batch.step, share);
  }
  // A chain serves only the step that follows it.
  for (const std::shared_ptr<ChainDrafter>& drafter : std::exchange(chained_, {})) {
    if (drafter) drafter->chain = {};
  }
  for (int column = 0; chains.depth != 0 && column < std::ssize(batch.shares); ++column) {
    if (ChainDrafter* drafter = chained_.emplace_back(batch.shares[column].job->chain_drafter).get())
      drafter->begin({chains.depth, column}, batch.shares[column].end);
  }
  if (setup_.drafts.chain_takes_state)
    chains.states = sequences_.unused_states(static_cast<int>(chained_.size()));
  batch.step.end_with(std::move(chains));
  batch.changes = sequences_.take_changes();
}

// The last of its tokens was only drawn.
void Scheduler::settle(const Job& job) {
  if (job.slot >= 0) sequences_.keep(job.slot, job.known() - 1);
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
  settle(job);
  if (leaving == Leaving::keeps) sequences_.retire(job.slot, job.tokens);
  if (leaving == Leaving::withholds) sequences_.truncate(job.slot, 0);
  if (leaving == Leaving::spoils) sequences_.discard(job.slot);
  free_slots_.push_back(std::exchange(job.slot, -1));
  running_.erase(job.id);
}

void Scheduler::put_back(const JobPointer& job, Leaving leaving) {
  leave_slot(*job, leaving);
  waiting_[job->id] = job;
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
