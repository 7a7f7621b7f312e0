// Threads that share out loops. Idle ones spin briefly, and then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

#include "base/foreign_threads.h"

namespace gatefuse {

class ThreadPool {
 public:
  static constexpr int most_threads = 4096;
  // Long enough to span the gaps between a model's operators.
  static constexpr std::chrono::microseconds usual_spin_time{200};

  // The count includes the calling thread, which always takes part. With foreign threads it starts none.
  explicit ThreadPool(int threads, ForeignThreads foreign = {},
                      std::chrono::microseconds spin_time = usual_spin_time);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }
  // Has the workers spin anew, for a loop that may come soon. A short one would end before they had woken.
  void rouse();

 private:
  friend class Team;
  class Workers;

  // The child of a fork has lost the threads, and starts its own here.
  Workers& workers();

  int threads_;
  ForeignThreads foreign_;
  std::chrono::microseconds spin_time_;
  std::atomic<Workers*> workers_;
};

// One parallel region: the use of a pool for a series of loops. Other callers wait for their turn, unless
// the pool has one thread or foreign ones. Workers take on the caller's rounding and flush-to-zero modes.
class Team {
 public:
  explicit Team(ThreadPool& pool);

  int threads() const { return threads_; }

  // Calls body(begin, end), which must not throw, on ranges that cover [0, count) once, and returns when all
  // are done. Ranges go to whichever thread is free. They shrink towards the end, down to about `shortest`
  // items; a loop that short runs on the caller alone. An Interruption may end it early.
  template <class Body>
  void for_ranges(int64_t count, int64_t shortest, const Body& body) {
    run(Loop::of(count, shortest, body));
  }

  struct Loop {
    int64_t count;
    int64_t shortest;

    const void* body;
    void (*call)(const void* body, int64_t begin, int64_t end);

    template <class Body>
    static Loop of(int64_t count, int64_t shortest, const Body& body) {
      return {count, shortest, &body, [](const void* erased, int64_t begin, int64_t end) {
                (*static_cast<const Body*>(erased))(begin, end);
              }};
    }
  };

 private:
  void run(const Loop& loop);
  void share(const Loop& loop);

  int threads_;
  ForeignThreads foreign_;
  ThreadPool::Workers* workers_ = nullptr;
  std::unique_lock<std::mutex> turn_;
};

}  // namespace gatefuse
