#include "engine/job.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace gatefuse::engine {

Job::Job(Submission submission)
    : id(submission.id),
      request(std::move(submission.request)),
      signals(std::move(submission.signals)),
      tokens(std::exchange(request.prompt, {})),
      prompt_length(known()) {
  std::ranges::sort(request.end_tokens);
}

bool Job::is_paused() const {
  return request.most_unread != 0 && signals->unread_tokens + drawing >= request.most_unread;
}

bool Job::is_about_to_end(int context) const {
  return drawing != 0 &&
         (answered() + drawing >= request.max_tokens.value_or(INT_MAX) || known() + drawing > context);
}

std::span<const int32_t> Job::resumable() const {
  if (avoids_cache) return {};
  return std::span(tokens).first(known() - (answered() == 0 ? std::max(request.logit_rows, 1) : 1));
}

int Job::draft_room(int length, int context) const {
  // Each mask of a round is made while the device waits.
  if (avoids_cache || has_slow_guide) return 0;
  int room = std::min(context, next_checkpoint(length - 1)) - length;
  if (request.max_tokens) room = std::min(room, *request.max_tokens - (length - prompt_length) - 1);
  if (request.most_unread != 0) room = std::min(room, request.most_unread - signals->unread_tokens - 1);
  return std::max(room, 0);
}

// A checkpoint ends a chunk, which costs one more step. So a short prompt gets only those that are asked for,
// or that have proved to be needed.
void Job::choose_checkpoints(int resumed, int known_tokens, int page_tokens) {
  const int few_tokens = page_tokens / 8;
  const int long_prompt = 8 * page_tokens;
  checkpoint_spacing = 32 * page_tokens;
  checkpointed = resumed;
  checkpoints = request.resume_points;
  // Two texts have parted here, and a third may too.
  if (known_tokens - resumed >= few_tokens) checkpoints.push_back(known_tokens);
  // The next turn of a conversation may lack the opening of this answer, and an edit is likeliest near the
  // end.
  if (request.resume_points.empty() && prompt_length >= page_tokens)
    checkpoints.push_back(prompt_length - (prompt_length - resumed >= long_prompt ? few_tokens : 0));
  if (prompt_length - resumed > checkpoint_spacing) checkpoints.push_back(prompt_length - long_prompt);
  std::ranges::sort(checkpoints);
}

int Job::next_checkpoint(int length) const {
  if (checkpoint_spacing == 0) return INT_MAX;
  const auto chosen = std::ranges::upper_bound(checkpoints, length);
  return std::min(chosen == checkpoints.end() ? INT_MAX : *chosen,
                  (length / checkpoint_spacing + 1) * checkpoint_spacing);
}

}  // namespace gatefuse::engine
