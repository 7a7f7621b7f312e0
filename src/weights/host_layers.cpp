#include "weights/host_layers.h"

namespace gatefuse::weights {

HostLayers::HostLayers(const Catalog& file, PlacedCatalog& placed, const Placement& placement, Device& device,
                       const Execution& execution, HostExperts* host, int threads,
                       const CacheSettings& settings) {
  if (placement.host_layers != 0)
    cpu_layers_.emplace(placed, placement, device, execution, settings.tokens, threads, settings.arithmetic);
  if (placement.cache)
    placed.relay =
        cache_.emplace(file, placed, placement.cache, device, execution, *host, settings).relay_access();
}

void HostLayers::begin_step() {
  if (cache_) cache_->begin_step();
}

void HostLayers::run(const MoeLayer& layer) {
  if (!cache_) return cpu_layers_.value().run(layer);
  cache_->run(layer);
  cache_->wake();
}

void HostLayers::check() {
  if (cache_) cache_->check();
}

}  // namespace gatefuse::weights
