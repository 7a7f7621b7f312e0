// Runs the feed-forward layers that lie on another GPU. The tokens travel there and back through the host.
#pragma once

#include "weights/cache/expert_cache.h"
#include "weights/placement.h"

namespace gatefuse::weights {

class Companion {
 public:
  // `main` has the step's values. `host` is needed only if the share has a cache.
  Companion(const Catalog& file, const Catalog& placed, const Share& share, Device& device, Device& main,
            void* main_stream, HostExperts* host, CacheSettings settings);
  Companion(const Companion&) = delete;
  Companion& operator=(const Companion&) = delete;
  ~Companion();

  bool holds(int layer) const { return layer >= first_layer_ && layer < end_layer_; }
  const std::optional<ExpertCache>& cache() const { return cache_; }
  void run(const MoeLayer& layer);

 private:
  Device& device_;
  Device& main_;
  void* main_stream_;
  int first_layer_;
  int end_layer_;
  Handle stream_;
  Handle workspace_;
  Execution execution_;
  Handle rows_;
  // Each GPU queues copies only from staging memory of its own.
  Handle outward_;
  Handle homeward_;
  std::optional<ExpertCache> cache_;
};

}  // namespace gatefuse::weights
