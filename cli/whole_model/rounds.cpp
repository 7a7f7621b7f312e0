#include "whole_model/rounds.h"

namespace gatefuse::cli {
namespace {

void require_room(bool has_room) {
  if (!has_room)
    fail(Status::out_of_memory, "the cache has no room for the rounds; take fewer, or a shorter prompt");
}

}  // namespace

OwnRounds::OwnRounds(engine::Prepared prepared, Device& device, const weights::Progress& progress)
    : device_(device),
      runner_(std::move(prepared.model), device, std::move(prepared.setup), progress),
      sequences_(runner_.model().state, runner_.setup()) {}

void OwnRounds::start(std::span<const int32_t> tokens) {
  sequences_.truncate(0, 0);
  const int length = static_cast<int>(tokens.size()) - 1;
  for (int first = 0, end = 0; first < length; first = end) {
    end = std::min(first + runner_.setup().chunk_tokens, length);
    require_room(sequences_.grow(0, end));
    engine::Step step;
    step.add(0, sequences_.recurrent_state(0), first, tokens.subspan(first, end - first));
    step.follow_with(tokens[end]);
    runner_.queue_pass(step, sequences_.take_changes());
    runner_.queue_drafts(step);
  }
  finish();
}

engine::Step OwnRounds::step_of(const Round& round) {
  const engine::Setup& setup = runner_.setup();
  const int position = sequences_.length(0);
  const int drafts = static_cast<int>(round.tokens.size()) - 1;
  const int chain_states = setup.drafts.chain_takes_state && round.depth != 0 ? 1 : 0;
  require_room(!setup.drafts.takes_states || drafts + chain_states <= setup.draft_states);
  require_room(sequences_.grow(0, position + 1) &&
               sequences_.reserve(0, position + 1 + drafts + round.depth));
  engine::Step step;
  step.add(0, sequences_.recurrent_state(0), position, round.tokens.first(1));
  step.add_drafts(round.tokens.subspan(1), sequences_.try_out(0, drafts));
  for (int index = 0; index <= drafts; ++index)
    step.want(
        {.position = position + index, .sampling = &greedy_, .is_masked = forces_draws, .drafts = index});
  if (round.depth != 0)
    step.end_with(
        {round.depth, setup.drafts.shortlist(shortlist_parts), sequences_.unused_states(chain_states)});
  return step;
}

void OwnRounds::force_draws(const Round& round) {
  const engine::Sampler& sampler = runner_.buffers().sampler;
  std::vector<uint32_t> masks(round.tokens.size() * sampler.mask_words());
  for (int index = 0; index < round.kept; ++index) {
    const int32_t token = index + 1 < round.kept ? round.tokens[index + 1] : round.next;
    masks[index * sampler.mask_words() + token / 32] = 1U << (token % 32);
  }
  sampler.set_masks(masks, runner_.uploads());
}

void OwnRounds::plain_step(int32_t token) {
  const engine::Step step = step_of({{&token, 1}});
  runner_.queue_pass(step, sequences_.take_changes());
  wait_for_step_before(runner_.queue_draws(step).ready);
}

void OwnRounds::round(const Round& round) {
  const int length = sequences_.length(0) + round.kept;
  const engine::Step step = step_of(round);
  runner_.queue_pass(step, sequences_.take_changes());
  if (forces_draws) force_draws(round);
  const engine::Results results = runner_.queue_draws(step);
  runner_.queue_drafts(step);
  wait_for_step_before(results.ready);
  if (step.shape().has_drafts) results.ready();
  sequences_.keep(0, length);
}

std::vector<int32_t> OwnRounds::drafts(int depth) {
  std::vector<int32_t> tokens(depth);
  device_.download(tokens.data(), runner_.buffers().drafts, depth * sizeof(int32_t), runner_.stream());
  return tokens;
}

}  // namespace gatefuse::cli
