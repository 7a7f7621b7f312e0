#include "engine/guide.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace gatefuse::engine {

std::optional<int32_t> Guide::exchange(std::vector<uint32_t> mask) {
  std::unique_lock lock(mutex_);
  mask_ = std::move(mask);
  if (token_time_) usual_delay_ = (3 * usual_delay_ + (Clock::now() - *token_time_)) / 4;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !mask_ || closing_reason_; });
  return closing_reason_ ? std::nullopt : std::optional(token_);
}

void Guide::close(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!closing_reason_) closing_reason_ = reason;
  changed_.notify_all();
}

void Guide::note(int32_t token) {
  const std::lock_guard lock(mutex_);
  mask_.reset();
  token_ = token;
  token_time_ = Clock::now();
  changed_.notify_all();
}

bool Guide::is_ready() const {
  const std::lock_guard lock(mutex_);
  return mask_ || closing_reason_;
}

Guide::Clock::duration Guide::usual_delay() const {
  const std::lock_guard lock(mutex_);
  return usual_delay_;
}

void Guide::read(std::span<uint32_t> words, const std::atomic<bool>& cancelled) const {
  constexpr std::chrono::milliseconds between_looks(5);
  std::unique_lock lock(mutex_);
  while (!mask_) {
    if (closing_reason_) fail(Status::invalid_argument, *closing_reason_);
    if (cancelled) return;
    changed_.wait_for(lock, between_looks);
  }
  std::copy_n(mask_->begin(), std::min(mask_->size(), words.size()), words.begin());
}

}  // namespace gatefuse::engine
