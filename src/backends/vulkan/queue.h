// Submits commands in order, and keeps them until the device is done with them.
#pragma once

#include <atomic>
#include <deque>

#include "backends/vulkan/commands.h"

namespace gatefuse::vulkan {

// A fence. It is not used again while anyone holds it.
using Ticket = std::shared_ptr<VkFence_T>;

class Queue {
 public:
  // All that may have the same handle share the mutex.
  Queue(const Connection& connection, Pipelines& pipelines, VkQueue handle, uint32_t family,
        std::mutex& submitting)
      : connection_(connection),
        pipelines_(pipelines),
        handle_(handle),
        family_(family),
        submitting_(submitting) {}
  ~Queue() { drain(); }

  // Commands that nobody else uses, from earlier calls if there are any.
  std::shared_ptr<Commands> spare_commands();
  // Waits only if very many submissions are unfinished.
  Ticket submit(const std::shared_ptr<Commands>& commands);
  // What is submitted from now on waits for all that the other has so far. Both must be drained before either
  // ends.
  void follow(Queue& other);
  Ticket last_ticket();  // null if all is done
  bool is_done(const Ticket& ticket) { return !ticket || is_done(ticket, 0); }
  void wait(const Ticket& ticket);
  void wait_for_all();
  // The same for destructors. A lost device uses nothing any more.
  void drain() noexcept;
  bool is_lost() const { return lost_; }

 private:
  struct Submission {
    Ticket ticket;
    std::shared_ptr<Commands> commands;
  };

  Ticket submit(const VkSubmitInfo& info, const std::shared_ptr<Commands>& commands);
  std::pair<VkSemaphore, uint64_t> signal();
  void check_device(VkResult result, const char* action);
  bool is_done(const Ticket& ticket, uint64_t nanoseconds);
  void retire();
  Ticket spare_fence();

  const Connection& connection_;
  Pipelines& pipelines_;
  VkQueue handle_;
  uint32_t family_;
  std::mutex& submitting_;
  std::atomic<bool> lost_ = false;

  std::mutex spares_mutex_;
  std::vector<std::unique_ptr<Commands>> spare_commands_;
  std::vector<Owned<VkFence>> fences_;
  std::vector<VkFence> spare_fences_;

  std::mutex mutex_;
  std::deque<Submission> unfinished_;
  Owned<VkSemaphore> timeline_;
  uint64_t signals_ = 0;
};

}  // namespace gatefuse::vulkan
