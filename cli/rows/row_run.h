// A workload on one device with one number of tokens. Calls take turns over several sets of activations, so
// that the cache does not serve them.
#pragma once

#include "conformance/verdict.h"
#include "device/device.h"
#include "rows/workloads.h"

namespace gatefuse::cli {

class RowRun {
 public:
  RowRun(Device& device, const Workload& workload, int64_t tokens);

  // Runs one call, and judges some of its tokens by the reference device.
  conformance::Verdict check();
  double time_once();  // seconds a call
  int64_t data_bytes() const { return sets_ * tokens_ * workload_.token_bytes; }
  const char* kernel() const { return device_.plan(call(0)).kernel; }

 private:
  Tensor place(const Workload::Array& array);
  Operation call(int64_t set) const;
  std::vector<HostTensor> download_token(int64_t token) const;

  Device& device_;
  const Workload& workload_;
  int64_t tokens_;
  int64_t sets_;
  int64_t calls_;  // in a replay
  Handle stream_;
  std::vector<Handle> memory_;
  std::vector<Tensor> views_;  // of all sets, end to end
  Replay replay_;
};

}  // namespace gatefuse::cli
