#include "base/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <chrono>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/interruption.h"

namespace gatefuse {
namespace {

// Plain counters, so that ThreadSanitizer checks the pool's ordering too.
bool covers_once(Team& team, int64_t count, int64_t shortest) {
  std::vector<int> visits(count);
  team.for_ranges(count, shortest, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  return visits == std::vector<int>(count, 1);
}

// The deadline only turns a hang into a failure.
bool reaches(const std::atomic<int>& counter, int target) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (counter < target && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  return counter >= target;
}

// Each item waits for all the others, so every thread must take one, and finds `holds` true.
template <class Condition>
bool on_every_thread(ThreadPool& pool, const Condition& holds) {
  std::atomic<int> arrived{0};
  std::atomic<int> passed{0};
  Team(pool).for_ranges(pool.threads(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    ++arrived;
    if (reaches(arrived, pool.threads()) && holds()) ++passed;
  });
  return passed == pool.threads();
}

bool all_threads_work(ThreadPool& pool) {
  return on_every_thread(pool, [] { return true; });
}

TEST(ThreadPool, CoversEachItemOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    Team team(pool);
    for (const int64_t count : {0, 1, 2, 3, 17, 1000, 65537}) {
      for (const int64_t shortest : {1, 2, 16, 5000}) {
        EXPECT_TRUE(covers_once(team, count, shortest)) << threads << " " << count << " " << shortest;
      }
    }
  }
}

// Makes as many calls as `user` says, each on a thread of its own that rounds in another way.
void run_on_new_threads(void* user, int /*threads*/, void (*task)(void*), void* argument) {
  std::vector<std::jthread> threads(*static_cast<const int*>(user));
  for (std::jthread& thread : threads) {
    thread = std::jthread([=] {
      std::fesetround(FE_DOWNWARD);
      task(argument);
      EXPECT_EQ(std::fegetround(), FE_DOWNWARD);
    });
  }
}

TEST(ThreadPool, ForeignThreadsMayMakeAnyNumberOfCalls) {
  for (int calls : {0, 1, 3}) {
    ThreadPool pool(3, {run_on_new_threads, &calls});
    Team team(pool);
    for (const int64_t count : {0, 1, 17, 65537})
      EXPECT_TRUE(covers_once(team, count, 2)) << calls << " " << count;
    if (calls != 3) continue;
    EXPECT_TRUE(on_every_thread(pool, [caller = std::this_thread::get_id()] {
      return std::this_thread::get_id() != caller && std::fegetround() == FE_TONEAREST;
    }));
  }
}

TEST(ThreadPool, RefusesABadThreadCount) {
  for (const int threads : {-1, 0, ThreadPool::most_threads + 1}) EXPECT_THROW(ThreadPool{threads}, Error);
}

TEST(ThreadPool, WakesSleepingThreads) {
  ThreadPool pool(4);
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_TRUE(all_threads_work(pool));
  }
}

TEST(ThreadPool, OthersTakeOverFromAStalledThread) {
  constexpr int count = 1000;
  ThreadPool pool(2);
  std::atomic<int> done{0};
  Team(pool).for_ranges(count, 1, [&](int64_t begin, int64_t end) {
    if (begin == 0) {
      EXPECT_LE(end, count / 4);
      EXPECT_TRUE(reaches(done, count - end));
    }
    done += static_cast<int>(end - begin);
  });
  EXPECT_EQ(done, count);
}

TEST(ThreadPool, ServesConcurrentCallers) {
  ThreadPool pool(3);
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 100; ++round) {
        Team team(pool);
        EXPECT_TRUE(covers_once(team, 50 + round, 1) && covers_once(team, 3, 1));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, WorkersFollowTheCallersRounding) {
  ThreadPool pool(3);
  for (const int mode : {FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    EXPECT_TRUE(on_every_thread(pool, [mode] { return std::fegetround() == mode; }));
  }
}

#if defined(__SANITIZE_THREAD__)
constexpr bool thread_sanitizer = true;
#elif defined(__has_feature)
constexpr bool thread_sanitizer = __has_feature(thread_sanitizer);
#else
constexpr bool thread_sanitizer = false;
#endif

TEST(ThreadPool, AnInterruptionEndsALoopMidwayAndThePoolGoesOn) {
  constexpr int64_t count = 6400;
  for (const int threads : {1, 3}) {
    ThreadPool pool(threads);
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<int64_t> done = 0;
    for (const bool stops : {true, false}) {
      done = 0;
      std::atomic<bool> polled = false;
      Interruption interruption([&] {
        EXPECT_EQ(std::this_thread::get_id(), caller);
        polled = true;
        if (stops) fail(Status::internal, "stopped");
      });
      const auto run = [&] {
        Team(pool).for_ranges(count, 1, [&](int64_t begin, int64_t end) {
          while (stops ? interruption.goes_on() : !polled) std::this_thread::yield();
          done += end - begin;
        });
      };
      if (stops) {
        EXPECT_THROW(run(), Error);
        EXPECT_LE(done, count / 32);
      } else {
        run();
        EXPECT_EQ(done, count);
      }
    }
  }
}

TEST(ThreadPool, WorksInAChildForkedWhileThePoolWasInUse) {
  if (thread_sanitizer) GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
  ThreadPool pool(3);
  auto unused_in_child = std::make_unique<ThreadPool>(2);
  ASSERT_TRUE(all_threads_work(pool) && all_threads_work(*unused_in_child));
  {
    const Team in_use(pool);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(120);
      unused_in_child.reset();
      _exit(all_threads_work(pool) ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
  EXPECT_TRUE(all_threads_work(pool));
}

}  // namespace
}  // namespace gatefuse
