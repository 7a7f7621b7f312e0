#include "base/process.h"

#include <pthread.h>

#include <atomic>

namespace gatefuse {

uint32_t forks_so_far() {
  static std::atomic<uint32_t> forks{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

std::vector<std::string> begin_program(int count, char** arguments) { return {arguments, arguments + count}; }

}  // namespace gatefuse
