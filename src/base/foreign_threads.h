// An engine's own thread pool, which takes the place of ours.
#pragma once

namespace gatefuse {

struct ForeignThreads {
  // Calls task(argument) up to `threads` times, on any threads, and returns when all
  // those calls have returned.
  void (*run)(void* user, int threads, void (*task)(void* argument), void* argument) = nullptr;
  void* user = nullptr;
};

}  // namespace gatefuse
