// Stops a thread's parallel loops midway, since one operator can take a slow CPU many seconds.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>

namespace gatefuse {

// While it lives, the thread that made it calls `poll` between the pieces of its loops. If that throws, all
// threads leave the loop, and the exception comes out of it.
class Interruption {
 public:
  explicit Interruption(std::function<void()> poll);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  static Interruption* current();  // the calling thread's, or null

  // Any thread of a loop may ask. A body whose single items are long should.
  bool goes_on() noexcept;
  void rethrow_if_stopped() const;

 private:
  std::function<void()> poll_;
  Interruption* outer_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<bool> stopped_ = false;
  std::exception_ptr cause_;
};

}  // namespace gatefuse
