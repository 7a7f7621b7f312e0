// Brings a block that lies on the host to the device for one pass. With many tokens an expert, that takes
// less time than the CPU's arithmetic would.
#pragma once

#include "base/thread_pool.h"
#include "model/moe_block.h"

namespace gatefuse::decoder {

// From this many tokens on, a pass of this block is faster on the device.
int64_t fewest_visit_tokens(const model::MoeBlock& block, int threads);
size_t visit_bytes(const model::MoeBlock& block);

class Visits {
 public:
  // `bytes` of the device's memory hold one block at a time.
  Visits(Device& device, size_t bytes, int threads);

  // Copies the block, in the stream's order, and gives its views on the device.
  model::MoeBlock bring(model::MoeBlock block, void* stream);

 private:
  Device& device_;
  Handle room_;
  ThreadPool copiers_;
  Handle staging_;  // a piece for each copier
};

}  // namespace gatefuse::decoder
