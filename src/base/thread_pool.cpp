#include "base/thread_pool.h"

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/interruption.h"
#include "base/process.h"

namespace gatefuse {
namespace {

void relax() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Where threads wait for a condition on sequentially consistent atomics.
class WaitingRoom {
 public:
  template <class Condition>
  void wait(const Condition& holds, std::chrono::microseconds spin_time) {
    const auto deadline = std::chrono::steady_clock::now() + spin_time;
    do {
      for (int spin = 0; spin < 256; ++spin) {
        if (holds()) return;
        relax();
      }
      // The thread that is awaited may need this very core.
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  // To be called after the condition has changed.
  void wake() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

int64_t claim_size(int64_t left, int threads, int64_t shortest) {
  return std::min(left, std::max(left / (int64_t{2} * threads), shortest));
}

// Every call takes ranges until none is left, so it does not matter how many calls are made.
struct ForeignLoop {
  const Team::Loop& loop;
  int threads;
  std::atomic<int64_t> unclaimed;
  std::fenv_t environment{};

  static void work(void* argument) {
    auto& [loop, threads, unclaimed, environment] = *static_cast<ForeignLoop*>(argument);
    std::fenv_t own{};
    std::fegetenv(&own);
    std::fesetenv(&environment);
    for (int64_t left = unclaimed; left > 0; left = unclaimed) {
      const int64_t count = claim_size(left, threads, loop.shortest);
      if (unclaimed.compare_exchange_weak(left, left - count))
        loop.call(loop.body, loop.count - left, loop.count - left + count);
    }
    std::fesetenv(&own);
  }
};

}  // namespace

// A loop ends when its items are done, not when every thread has seen it, so one that is asleep or was
// descheduled delays nobody. Only a thread that holds a claim reads the loop, which is then still alive.
class ThreadPool::Workers {
 public:
  Workers(int threads, std::chrono::microseconds spin_time) : count_(threads), spin_time_(spin_time) {
    threads_.reserve(threads - 1);
    try {
      for (int i = 1; i < threads; ++i) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
      stop();
      fail(Status::out_of_memory, "cannot start ", threads, " threads: ", error.what());
    }
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { stop(); }

  bool lost_in_fork() const { return forks_ != forks_so_far(); }

  std::unique_lock<std::mutex> begin_region() {
    std::unique_lock turn(turn_);
    ++region_;
    std::fegetenv(&environment_);
    return turn;
  }

  void rouse() {
    ++rousings_;
    idle_.wake();
  }

  void run(const Team::Loop& loop) {
    loop_ = loop;
    shortest_.store(loop.shortest, std::memory_order_relaxed);
    unfinished_.store(loop.count, std::memory_order_relaxed);
    unclaimed_ = loop.count;
    idle_.wake();
    uint64_t region = region_;
    work(region);
    finished_.wait([this] { return unfinished_ == 0; }, spin_time_);
  }

 private:
  void serve() {
    uint64_t region = 0;
    while (!stopping_) {
      const uint64_t rousings = rousings_;
      idle_.wait([&] { return unclaimed_ > 0 || stopping_ || rousings_ != rousings; }, spin_time_);
      work(region);
    }
  }

  // A late thread may size its claim by the previous loop's bound. The claim is valid all the same.
  void work(uint64_t& known_region) {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      const int64_t count = claim_size(left, count_, shortest_.load(std::memory_order_relaxed));
      if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
      if (known_region != region_) {
        known_region = region_;
        std::fesetenv(&environment_);
      }
      loop_.call(loop_.body, loop_.count - left, loop_.count - left + count);
      if (unfinished_.fetch_sub(count) == count) finished_.wake();
    }
  }

  void stop() {
    stopping_ = true;
    idle_.wake();
    for (std::thread& thread : threads_) thread.join();
  }

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> shortest_{1};
  Team::Loop loop_{};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  uint64_t region_ = 0;
  std::fenv_t environment_{};
  alignas(64) std::atomic<bool> stopping_{false};
  std::atomic<uint64_t> rousings_{0};
  const uint32_t forks_ = forks_so_far();
  const int count_;
  const std::chrono::microseconds spin_time_;
  std::vector<std::thread> threads_;
  WaitingRoom idle_;
  WaitingRoom finished_;
  std::mutex turn_;
};

ThreadPool::ThreadPool(int threads, ForeignThreads foreign, std::chrono::microseconds spin_time)
    : threads_(threads), foreign_(foreign), spin_time_(spin_time), workers_(nullptr) {
  if (threads < 1 || threads > most_threads) {
    fail(Status::invalid_argument, "threads: expected 1 to ", most_threads, ", got ", threads);
  }
  if (threads > 1 && foreign.run == nullptr) workers_ = new Workers(threads, spin_time);
}

// Workers lost in a fork are abandoned: their threads cannot be joined, and their locks may be held.
ThreadPool::~ThreadPool() {
  Workers* current = workers_;
  if (current != nullptr && !current->lost_in_fork()) delete current;
}

ThreadPool::Workers& ThreadPool::workers() {
  Workers* current = workers_;
  if (!current->lost_in_fork()) return *current;
  auto fresh = std::make_unique<Workers>(threads_, spin_time_);
  return workers_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void ThreadPool::rouse() {
  if (workers_ != nullptr) workers().rouse();
}

Team::Team(ThreadPool& pool) : threads_(pool.threads()), foreign_(pool.foreign_) {
  if (threads_ == 1 || foreign_.run != nullptr) return;
  workers_ = &pool.workers();
  turn_ = workers_->begin_region();
}

void Team::run(const Loop& loop) {
  Interruption* interruption = Interruption::current();
  if (interruption == nullptr) return share(loop);
  // A thread keeps its range, and so its cache, and takes a 32nd of the loop's time for a piece.
  const int64_t piece = std::max({loop.count / (int64_t{32} * threads_), loop.shortest, int64_t{1}});
  const auto in_pieces = [&](int64_t begin, int64_t end) {
    for (; begin < end && interruption->goes_on(); begin += piece)
      loop.call(loop.body, begin, std::min(begin + piece, end));
  };
  share(Loop::of(loop.count, loop.shortest, in_pieces));
  interruption->rethrow_if_stopped();
}

void Team::share(const Loop& loop) {
  if (threads_ == 1 || loop.count <= loop.shortest) {
    if (loop.count > 0) loop.call(loop.body, 0, loop.count);
  } else if (workers_ != nullptr) {
    workers_->run(loop);
  } else {
    ForeignLoop shared{loop, threads_, loop.count};
    std::fegetenv(&shared.environment);
    foreign_.run(foreign_.user, threads_, ForeignLoop::work, &shared);
    // For a pool that made no call, as one that is shutting down may.
    if (shared.unclaimed > 0) ForeignLoop::work(&shared);
  }
}

}  // namespace gatefuse
