#include "engine/handover.h"

#include <cstring>

namespace gatefuse::engine {

Handover::Handover(const models::Model& model, Stage& from, Stage& to, int most_tokens)
    : model_(model), from_(from), to_(to), follower_(stream_control_of(to.device())) {
  if (follower_ != nullptr && !follower_->can_follow(from.device())) follower_ = nullptr;
  const size_t bytes = value_bytes(most_tokens) + most_tokens * sizeof(int32_t);
  outward_ = from.device().allocate_staging(bytes);
  if (follower_ == nullptr) inward_ = to.device().allocate_staging(bytes);
}

size_t Handover::value_bytes(int tokens) const {
  program::Program program;
  blocks::Pass pass = from_.pass_of(program, {tokens});
  model_.take_values(pass);
  return program.value_bytes();
}

void Handover::queue(int tokens) {
  const size_t values = value_bytes(tokens);
  // The ids come first among the arguments. Those that the step before has drawn are known only to the last
  // stage.
  const bool has_ids = to_.share().companion != nullptr;
  const size_t ids = has_ids ? tokens * sizeof(int32_t) : 0;
  const size_t count = has_ids ? 2 : 1;

  auto* staged = static_cast<std::byte*>(outward_.get());
  const std::array outward{Copy{staged, from_.scratch_end() - values, values},
                           Copy{staged + values, from_.arguments(), ids}};
  from_.device().queue_copies(Direction::download, std::span(outward).first(count), from_.stream());
  if (follower_ != nullptr) {
    follower_->follow(to_.stream(), from_.device(), from_.stream());
  } else {
    from_.device().mark(from_.stream())();
    staged = static_cast<std::byte*>(std::memcpy(inward_.get(), staged, values + ids));
  }
  const std::array inward{Copy{to_.scratch_end() - values, staged, values},
                          Copy{to_.arguments(), staged + values, ids}};
  to_.device().queue_copies(Direction::upload, std::span(inward).first(count), to_.stream());
}

}  // namespace gatefuse::engine
