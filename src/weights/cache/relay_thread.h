// The host's side of device/relay.h: a thread that watches for the GPU's questions.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "device/relay.h"

namespace gatefuse::weights {

class RelayThread {
 public:
  // It must signal `placed`, and `computed` if it says so there. If it throws, all slots are left empty.
  using Answer = std::function<void(Relay::Signal question)>;

  // `answer` is called with the mutex held. `most_choices` is the length of the relay's places.
  RelayThread(const Relay& relay, size_t most_choices, std::mutex& mutex, Answer answer);
  RelayThread(const RelayThread&) = delete;
  RelayThread& operator=(const RelayThread&) = delete;
  ~RelayThread();

  // Tells that a question may come soon. Without that the thread is slower to notice.
  void wake();
  static uint64_t read(const uint64_t& word);
  static void signal(uint64_t& word, Relay::Signal signal);

  // Whether any step since the last restart may be wrong.
  bool has_failed() const;
  // Forgets all tickets and gives the cause of the failure. The GPU must be idle, and the mutex held.
  std::exception_ptr restart();

 private:
  void watch();
  void answer_question();

  const Relay& relay_;
  size_t most_choices_;
  std::mutex& mutex_;
  Answer answer_;
  std::atomic<uint64_t> answered_ = 0;
  std::exception_ptr cause_;
  std::atomic<bool> has_thrown_ = false;

  std::mutex nap_mutex_;
  std::condition_variable woken_;
  std::atomic<bool> is_woken_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace gatefuse::weights
