// Copies rows of logits from a device to where their outputs want them.
#pragma once

#include "base/thread_pool.h"
#include "engine/step.h"

namespace gatefuse::engine {

class LogitReader {
 public:
  LogitReader(Device& device, void* stream, const Tensor& logits, int threads)
      : device_(device), stream_(stream), logits_(logits), copiers_(threads) {}

  // The outputs belong to the first rows. It waits for the device only if one of them wants its logits.
  void read(std::span<const Output> outputs);

 private:
  Device& device_;
  void* stream_;
  Tensor logits_;
  ThreadPool copiers_;
  Handle staging_;
};

}  // namespace gatefuse::engine
