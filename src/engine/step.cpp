#include "engine/step.h"

#include <algorithm>
#include <bit>

namespace gatefuse::engine {
namespace {

// A device may plan for the longest that its page tables allow. Powers of two keep the shapes few.
int reach_of(int length) { return static_cast<int>(std::bit_ceil(std::max<uint32_t>(length, 8192))); }

}  // namespace

Step Step::of_shape(const StepShape& shape) {
  Step step;
  step.reach_ = shape.reach;
  step.ids_ = step.positions_ = step.token_slots_ = std::vector<int32_t>(shape.tokens);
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
  for (const int32_t id : tokens) {
    ids_.push_back(id);
    positions_.push_back(position++);
    token_slots_.push_back(slot);
  }
  lengths_.push_back(position);
  reach_ = std::max(reach_, reach_of(position));
}

void Step::add_drawn(int slot, int32_t recurrent_state, int position, int earlier_output) {
  const auto token = static_cast<int>(ids_.size());
  add(slot, recurrent_state, position, std::array{0});
  Carried* last = carried_.empty() ? nullptr : &carried_.back();
  if (last != nullptr && last->token + last->count == token && last->output + last->count == earlier_output) {
    ++last->count;
  } else {
    carried_.push_back({token, earlier_output, 1});
  }
}

int Step::want(const Output& output) {
  output_rows_.push_back(static_cast<int32_t>(ids_.size()) - (lengths_.back() - output.position));
  output_positions_.push_back(output.position);
  outputs_.push_back(output);
  return static_cast<int>(outputs_.size()) - 1;
}

StepShape Step::shape() const {
  return {static_cast<int>(ids_.size()), static_cast<int>(starts_.size()), static_cast<int>(outputs_.size()),
          reach_};
}

blocks::Indices Step::pack(Packer& packer) const {
  const auto add = [&](const std::vector<int32_t>& values) { return packer.add(Type::i32, values); };
  return {add(ids_),   add(positions_),        add(token_slots_),   add(starts_),      add(lengths_),
          add(slots_), add(recurrent_states_), add(output_starts_), add(output_rows_), add(output_positions_),
          reach_};
}

}  // namespace gatefuse::engine
