// Brings a block that lies on the host to the device for one pass. With many tokens an expert, that takes
// less time than the CPU's arithmetic would.
#pragma once

#include "base/thread_pool.h"
#include "weights/moe_block.h"

namespace gatefuse::weights {

// From this many tokens on, a pass of this block is faster on the device.
int64_t fewest_visit_tokens(const MoeBlock& block, int threads);
size_t visit_bytes(const MoeBlock& block);

class Visits {
 public:
  // `bytes` of the device's memory hold one block at a time.
  Visits(Device& device, size_t bytes, int threads);

  // Copies the block, in the stream's order, and gives its views on the device.
  MoeBlock bring(MoeBlock block, void* stream);

 private:
  Device& device_;
  Handle room_;
  ThreadPool copiers_;
  Handle staging_;  // a piece for each copier
};

}  // namespace gatefuse::weights
