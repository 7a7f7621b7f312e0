#include "base/interruption.h"

#include <utility>

namespace gatefuse {
namespace {

thread_local Interruption* innermost = nullptr;

}  // namespace

Interruption::Interruption(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

Interruption::~Interruption() { innermost = outer_; }

Interruption* Interruption::current() { return innermost; }

bool Interruption::goes_on() noexcept {
  if (stopped_ || std::this_thread::get_id() != owner_) return !stopped_;
  // The poll may run loops of its own.
  innermost = nullptr;
  try {
    poll_();
  } catch (...) {
    cause_ = std::current_exception();
    stopped_ = true;
  }
  innermost = this;
  return !stopped_;
}

void Interruption::rethrow_if_stopped() const {
  if (cause_) std::rethrow_exception(cause_);
}

}  // namespace gatefuse
