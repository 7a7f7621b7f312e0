// Runs the feed-forward layers whose weights stay on the host, in the midst of a GPU's work.
#pragma once

#include "weights/placement.h"
#include "weights/visits.h"

namespace gatefuse::weights {

class CpuLayers {
 public:
  // A step has at most `tokens`. The execution is the GPU's.
  CpuLayers(const Catalog& catalog, const Placement& placement, Device& device, const Execution& execution,
            int tokens, int threads, Arithmetic arithmetic);

  // Its x and out are dense, and lie on the device.
  void run(const MoeLayer& layer);

 private:
  Device& device_;
  Execution execution_;
  std::unique_ptr<Device> cpu_;
  Handle staging_;
  Handle workspace_;
  size_t workspace_bytes_ = 0;
  std::optional<Visits> visits_;
};

}  // namespace gatefuse::weights
