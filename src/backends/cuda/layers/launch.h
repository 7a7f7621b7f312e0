// The launches of the layers kernel within a recording.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "backends/cuda/layers/plan.h"

namespace gatefuse::cuda::layers {

// The recordings of one stream run in turn, and so share their mail. It is freed with the last of them.
class Mails {
 public:
  std::shared_ptr<void> take(Device& device, void* stream, size_t bytes);

 private:
  struct Mail {
    std::weak_ptr<void> memory;
    size_t bytes = 0;
  };

  std::mutex mutex_;
  std::map<void*, Mail> of_streams_;
};

// A plan, with its memory on the device. A copy keeps that alive.
class Launch {
 public:
  // The stages are uploaded on the stream, which must not be recording yet.
  Launch(const Plan& plan, Device& device, Mails& mails, void* stream);

  size_t operations() const { return operations_; }
  void queue(const Gpu& gpu, const Execution& execution, Timeline* timeline) const;

 private:
  size_t operations_;
  std::vector<const char*> names_;
  Arguments arguments_;
  Opening opening_;
  int shared_bytes_;
  std::shared_ptr<void> stages_;
  std::shared_ptr<void> mail_;
};

// By the index of their first operation. The operations must have been checked.
std::map<size_t, Launch> find_launches(const Gpu& gpu, std::span<const Operation> operations, Device& device,
                                       Mails& mails, void* stream);

}  // namespace gatefuse::cuda::layers
