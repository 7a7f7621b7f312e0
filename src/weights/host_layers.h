// Runs one GPU's feed-forward layers that need the host: those on the CPU, and those in an expert cache.
#pragma once

#include "weights/cache/expert_cache.h"
#include "weights/cpu_layers.h"
#include "weights/placed_catalog.h"

namespace gatefuse::weights {

class HostLayers {
 public:
  // The execution is the GPU's. `file` has the host's views, and must outlive it. `host` is needed only with
  // a cache.
  HostLayers(const Catalog& file, PlacedCatalog& placed, const Placement& placement, Device& device,
             const Execution& execution, HostExperts* host, int threads, const CacheSettings& settings);

  void begin_step();
  // Its x and out are dense, and lie on the device.
  void run(const MoeLayer& layer);
  // Call it before a step's results are used. If it throws, all steps that were queued are spoiled.
  void check();

  CacheCounts counts() const { return cache_ ? cache_->counts() : CacheCounts{}; }
  bool stages_experts() const { return cache_ && !cache_->is_pinned(); }

 private:
  std::optional<CpuLayers> cpu_layers_;
  std::optional<ExpertCache> cache_;
};

}  // namespace gatefuse::weights
