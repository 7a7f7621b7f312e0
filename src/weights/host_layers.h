// Runs the feed-forward layers that need the host: those on the CPU, on other GPUs and in an expert cache.
#pragma once

#include <list>

#include "weights/companion.h"
#include "weights/cpu_layers.h"
#include "weights/placed_catalog.h"

namespace gatefuse::weights {

class HostLayers {
 public:
  // A step has at most `tokens`. The execution is the GPU's. `file` has the host's views, and must outlive
  // it.
  HostLayers(const Catalog& file, PlacedCatalog& placed, const Placement& placement, Device& device,
             const Execution& execution, int tokens, int threads, Arithmetic arithmetic);

  void begin_step();
  // Its x and out are dense, and lie on the device.
  void run(const MoeLayer& layer);
  // Call it before a step's results are used. If it throws, all steps that were queued are spoiled.
  void check();

  CacheCounts counts() const;
  std::string remark() const;  // for the placement's text, if something will be slower than it could be

 private:
  std::vector<const ExpertCache*> caches() const;

  std::optional<CpuLayers> cpu_layers_;
  std::optional<HostExperts> host_experts_;
  std::list<Companion> companions_;
  std::optional<ExpertCache> cache_;
};

}  // namespace gatefuse::weights
