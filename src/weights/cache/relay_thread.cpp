#include "weights/cache/relay_thread.h"

#include <algorithm>
#include <utility>

#include "weights/cache/stopwatch.h"

namespace gatefuse::weights {
namespace {

// It spins for longer than a step of decoding takes, and then naps ever longer.
constexpr double spin_seconds = 0.02;
constexpr double nap_share = 1.0 / 64;
constexpr double longest_nap_seconds = 0.25;

}  // namespace

RelayThread::RelayThread(const Relay& relay, size_t most_choices, std::mutex& mutex, Answer answer)
    : relay_(relay), most_choices_(most_choices), mutex_(mutex), answer_(std::move(answer)) {
  *relay.signals = {};
  thread_ = std::thread([this] { watch(); });
}

RelayThread::~RelayThread() {
  is_stopping_ = true;
  wake();
  thread_.join();
}

void RelayThread::wake() {
  const std::lock_guard lock(nap_mutex_);
  is_woken_ = true;
  woken_.notify_one();
}

// Not all standard libraries have std::atomic_ref.
uint64_t RelayThread::read(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

void RelayThread::signal(uint64_t& word, Relay::Signal signal) {
  __atomic_store_n(&word, signal.word(), __ATOMIC_SEQ_CST);
}

bool RelayThread::has_failed() const { return has_thrown_ || read(relay_.signals->gave_up) != 0; }

std::exception_ptr RelayThread::restart() {
  Relay::Signals& signals = *relay_.signals;
  for (uint64_t* word : {&signals.asked, &signals.placed, &signals.computed, &signals.gave_up})
    signal(*word, {});
  answered_ = 0;
  has_thrown_ = false;
  if (cause_) return std::exchange(cause_, nullptr);
  return std::make_exception_ptr(Error(Status::device_error,
                                       "the GPU waited too long for experts from the host, as it does if the "
                                       "process is stopped or the model's disk hangs; try again"));
}

void RelayThread::watch() {
  for (Stopwatch idle; !is_stopping_;) {
    for (int spin = 0; spin < 65536 && read(relay_.signals->asked) == answered_; ++spin) continue;
    if (read(relay_.signals->asked) != answered_) {
      answer_question();
      idle = {};
    } else if (is_woken_.exchange(false)) {
      idle = {};
    } else if (const double seconds = idle.seconds(); seconds > spin_seconds) {
      std::unique_lock lock(nap_mutex_);
      woken_.wait_for(lock, std::chrono::duration<double>(std::min(seconds * nap_share, longest_nap_seconds)),
                      [this] { return is_woken_.load() || is_stopping_; });
    } else {
      std::this_thread::yield();
    }
  }
}

void RelayThread::answer_question() {
  const std::lock_guard lock(mutex_);
  const uint64_t word = read(relay_.signals->asked);
  if (answered_.exchange(word) == word) return;  // a restart came between
  const Relay::Signal question = Relay::Signal::of(word);
  try {
    // After a failure, the table may name experts that never arrived.
    if (!has_thrown_) return answer_(question);
  } catch (...) {
    cause_ = std::current_exception();
    has_thrown_ = true;
  }
  if (Relay::Signal::of(read(relay_.signals->placed)).ticket != question.ticket) {
    std::fill_n(relay_.places, most_choices_, -1);
    signal(relay_.signals->placed, {question.ticket});
  }
  signal(relay_.signals->computed, {question.ticket});
}

}  // namespace gatefuse::weights
