#include "backends/vulkan/queue.h"

namespace gatefuse::vulkan {
namespace {

// Each may hold an allocation, of which a driver need allow no more than 4096.
constexpr size_t most_unfinished = 256;

}  // namespace

std::shared_ptr<Commands> Queue::spare_commands() {
  {
    const std::lock_guard lock(mutex_);
    retire();
  }
  std::unique_lock lock(spares_mutex_);
  if (spare_commands_.empty())
    spare_commands_.push_back(std::make_unique<Commands>(connection_, pipelines_, family_));
  Commands* commands = spare_commands_.back().release();
  spare_commands_.pop_back();
  lock.unlock();
  return {commands, [this](Commands* returned) {
            const std::lock_guard returning(spares_mutex_);
            spare_commands_.emplace_back(returned);
          }};
}

Ticket Queue::spare_fence() {
  const Api& api = connection_.api;
  std::unique_lock lock(spares_mutex_);
  if (spare_fences_.empty()) {
    fences_.push_back(connection_.create(api.CreateFence, api.DestroyFence,
                                         {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, "make a fence"));
    spare_fences_.push_back(fences_.back().get());
  }
  VkFence fence = spare_fences_.back();
  check(api.ResetFences(connection_.device, 1, &fence), "reuse a fence");
  spare_fences_.pop_back();
  lock.unlock();
  return {fence, [this](VkFence returned) {
            const std::lock_guard returning(spares_mutex_);
            spare_fences_.push_back(returned);
          }};
}

Ticket Queue::submit(const std::shared_ptr<Commands>& commands) {
  const std::lock_guard lock(mutex_);
  Ticket ticket;
  for (const VkCommandBuffer& buffer : commands->buffers()) {
    ticket =
        submit({.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &buffer},
               commands);
  }
  return ticket;
}

Ticket Queue::submit(const VkSubmitInfo& info, const std::shared_ptr<Commands>& commands) {
  retire();
  Ticket ticket = spare_fence();
  const std::lock_guard lock(submitting_);
  check_device(connection_.api.QueueSubmit(handle_, 1, &info, ticket.get()), "queue work");
  unfinished_.push_back({ticket, commands});
  return ticket;
}

std::pair<VkSemaphore, uint64_t> Queue::signal() {
  const std::lock_guard lock(mutex_);
  if (!timeline_) {
    const VkSemaphoreTypeCreateInfo type{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                         VK_SEMAPHORE_TYPE_TIMELINE};
    timeline_ = connection_.create(connection_.api.CreateSemaphore, connection_.api.DestroySemaphore,
                                   {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type}, "make a semaphore");
  }
  VkSemaphore semaphore = timeline_.get();
  const uint64_t value = ++signals_;
  const VkTimelineSemaphoreSubmitInfo values{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                             .signalSemaphoreValueCount = 1,
                                             .pSignalSemaphoreValues = &value};
  submit({.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
          .pNext = &values,
          .signalSemaphoreCount = 1,
          .pSignalSemaphores = &semaphore},
         nullptr);
  return {semaphore, value};
}

void Queue::follow(Queue& other) {
  const auto [semaphore, value] = other.signal();
  const VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  const VkTimelineSemaphoreSubmitInfo values{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                             .waitSemaphoreValueCount = 1,
                                             .pWaitSemaphoreValues = &value};
  const std::lock_guard lock(mutex_);
  submit({.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
          .pNext = &values,
          .waitSemaphoreCount = 1,
          .pWaitSemaphores = &semaphore,
          .pWaitDstStageMask = &stages},
         nullptr);
}

Ticket Queue::last_ticket() {
  const std::lock_guard lock(mutex_);
  return unfinished_.empty() ? nullptr : unfinished_.back().ticket;
}

void Queue::wait(const Ticket& ticket) {
  check_device(VK_SUCCESS, "go on");
  while (ticket && !is_done(ticket, UINT64_MAX)) continue;
}

void Queue::wait_for_all() {
  wait(last_ticket());
  const std::lock_guard lock(mutex_);
  retire();
}

void Queue::drain() noexcept {
  const std::lock_guard lock(mutex_);
  for (const Submission& submission : unfinished_) {
    VkFence fence = submission.ticket.get();
    if (connection_.api.WaitForFences(connection_.device, 1, &fence, VK_TRUE, UINT64_MAX) ==
        VK_ERROR_DEVICE_LOST)
      lost_ = true;
  }
  unfinished_.clear();
}

// A driver need not keep reporting a loss, but the results stay undefined.
void Queue::check_device(VkResult result, const char* action) {
  if (result == VK_ERROR_DEVICE_LOST) lost_ = true;
  check(lost_ ? VK_ERROR_DEVICE_LOST : result, action);
}

bool Queue::is_done(const Ticket& ticket, uint64_t nanoseconds) {
  VkFence fence = ticket.get();
  const VkResult result = connection_.api.WaitForFences(connection_.device, 1, &fence, VK_TRUE, nanoseconds);
  check_device(result, "finish the queued work");
  return result == VK_SUCCESS;
}

void Queue::retire() {
  check_device(VK_SUCCESS, "go on");
  while (!unfinished_.empty() &&
         is_done(unfinished_.front().ticket, unfinished_.size() < most_unfinished ? 0 : UINT64_MAX))
    unfinished_.pop_front();
}

}  // namespace gatefuse::vulkan
