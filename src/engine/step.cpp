#include "engine/step.h"

#include <algorithm>
#include <bit>

namespace gatefuse::engine {
namespace {

// A device may plan for the longest that its page tables allow. Powers of two keep the shapes few.
int reach_of(int length) { return static_cast<int>(std::bit_ceil(std::max<uint32_t>(length, 8192))); }

// Neighbours share a copy.
void extend(std::vector<Step::Carried>& runs, const Step::Carried& next) {
  Step::Carried* last = runs.empty() ? nullptr : &runs.back();
  if (last != nullptr && last->token + last->count == next.token &&
      last->output + last->count == next.output && last->is_drafted == next.is_drafted) {
    ++last->count;
  } else {
    runs.push_back(next);
  }
}

}  // namespace

Step Step::of_shape(const StepShape& shape, const Chains& chains) {
  Step step;
  step.reach_ = shape.reach;
  step.has_drafts_ = shape.has_drafts;
  step.chains_ = chains;
  step.ids_ = step.positions_ = step.token_slots_ = step.token_states_ = step.followers_ =
      std::vector<int32_t>(shape.tokens);
  step.starts_ = step.lengths_ = step.slots_ = step.recurrent_states_ = std::vector<int32_t>(shape.sequences);
  step.output_rows_ = step.output_positions_ = std::vector<int32_t>(shape.outputs);
  step.output_starts_.resize(shape.sequences);
  step.outputs_.resize(shape.outputs);
  return step;
}

void Step::add(int slot, int32_t recurrent_state, int position, std::span<const int32_t> tokens) {
  starts_.push_back(static_cast<int32_t>(ids_.size()));
  output_starts_.push_back(static_cast<int32_t>(outputs_.size()));
  slots_.push_back(slot);
  recurrent_states_.push_back(recurrent_state);
  lengths_.push_back(position);
  append(tokens);
}

void Step::append(std::span<const int32_t> tokens) {
  for (const int32_t id : tokens) {
    if (std::ssize(ids_) != starts_.back()) followers_.back() = id;
    ids_.push_back(id);
    positions_.push_back(lengths_.back()++);
    token_slots_.push_back(slots_.back());
    token_states_.push_back(recurrent_states_.back());
    followers_.push_back(0);
  }
  reach_ = std::max(reach_, reach_of(lengths_.back()));
}

void Step::add_drawn(int slot, int32_t recurrent_state, int position, int earlier_output) {
  const auto token = static_cast<int>(ids_.size());
  add(slot, recurrent_state, position, std::array{0});
  extend(carried_, {token, earlier_output, 1});
}

void Step::add_drafts(std::span<const int32_t> drafts, std::span<const int32_t> earlier_states) {
  has_drafts_ = has_drafts_ || !drafts.empty();
  append(drafts);
  std::ranges::copy_backward(earlier_states, token_states_.end() - 1);
}

void Step::carry_draft(int index, int place) {
  extend(carried_, {starts_.back() + 1 + index, place, 1, true});
}

void Step::end_with(Chains chains) {
  chains_ = std::move(chains);
  reach_ = std::max(reach_, reach_of(longest()));
}

bool Step::draws_all() const {
  return outputs_.size() == ids_.size() &&
         std::ranges::all_of(outputs_, [](const Output& output) { return output.sampling != nullptr; });
}

std::vector<Step::Carried> Step::drawn_followers() const {
  std::vector<Carried> runs;
  for (int output = 0; output < std::ssize(outputs_); ++output) {
    if (outputs_[output].sampling != nullptr) extend(runs, {output_rows_[output], output, 1});
  }
  return runs;
}

std::vector<Output> Step::first_outputs() const {
  std::vector<Output> first;
  first.reserve(output_starts_.size());
  for (const int32_t start : output_starts_) first.push_back(outputs_[start]);
  return first;
}

int Step::want(const Output& output) {
  output_rows_.push_back(static_cast<int32_t>(ids_.size()) - (lengths_.back() - output.position));
  output_positions_.push_back(output.position);
  outputs_.push_back(output);
  return static_cast<int>(outputs_.size()) - 1;
}

StepShape Step::shape() const {
  return {static_cast<int>(ids_.size()), static_cast<int>(starts_.size()), static_cast<int>(outputs_.size()),
          reach_, has_drafts_};
}

blocks::Indices Step::pack(Packer& packer) const {
  const auto add = [&](const std::vector<int32_t>& values) { return packer.add(Type::i32, values); };
  return {add(ids_),
          add(positions_),
          add(token_slots_),
          add(starts_),
          add(lengths_),
          add(slots_),
          add(recurrent_states_),
          add(output_starts_),
          add(output_rows_),
          add(output_positions_),
          reach_,
          has_drafts_ ? add(token_states_) : Tensor{}};
}

}  // namespace gatefuse::engine
