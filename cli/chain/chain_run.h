// A chain on one device with one input: recorded once, then timed, profiled and traced.
#pragma once

#include "chain/chain.h"

namespace gatefuse::cli {

// One token in one block, with host copies of what went in and what came out.
struct SampledRow {
  size_t layer = 0;
  int64_t token = 0;
  HostTensor x;    // [1, H]
  HostTensor out;  // [1, H]
  HostTensor ids;  // [1, k]
};

struct Trace {
  std::vector<std::vector<int64_t>> loads;  // the tokens of each expert, layer by layer
  HostTensor output;

  // Means over the layers.
  double experts_used() const;
  double busiest_load() const;
  double bytes_read(const Chain& chain) const;
};

class ChainRun {
 public:
  // The blocks work in place on a device copy of the input.
  ChainRun(Device& device, std::span<const weights::PlacedBlock> blocks, HostTensor input,
           Arithmetic arithmetic);

  // Resets the input, then gives the wall time from the launch to the end of the last block.
  double time_once();
  HostTensor output() const;  // of the latest run
  const char* kernel() const;
  // Median seconds a block.
  std::vector<StageTime> stages(double seconds);
  // Runs the blocks one at a time, and fills in the samples.
  Trace trace(std::span<SampledRow> samples);

 private:
  MoeLayer traced(const Operation& operation) const;
  void reset();
  HostTensor download(const Tensor& tensor) const;

  Device& device_;
  HostTensor input_;
  Handle stream_;
  Handle x_memory_;
  Handle ids_memory_;
  Handle workspace_;
  Tensor x_;
  std::vector<Operation> operations_;
  Execution execution_;
  Replay replay_;
};

}  // namespace gatefuse::cli
