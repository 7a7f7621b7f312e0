#include "weights/host_layers.h"

#include "base/cpu_allowance.h"
#include "base/host.h"

namespace gatefuse::weights {
namespace {

// Pinned pages cannot make room for anything else.
bool has_room_to_pin(size_t bytes) { return bytes <= host_available_bytes() / 8 * 7; }

}  // namespace

HostLayers::HostLayers(const Catalog& file, PlacedCatalog& placed, const Placement& placement, Device& device,
                       const Execution& execution, int tokens, int threads, Arithmetic arithmetic) {
  if (placement.host_layers != 0)
    cpu_layers_.emplace(placed, placement, device, execution, tokens, threads, arithmetic);
  const size_t cached_bytes = placement.cached_file_bytes();
  // With a relay, one core is the thread's that waits for the GPU.
  const int cores = std::max(cpu_allowance() - (device.info().relays ? 1 : 0), 1);
  HostExperts* host = cached_bytes == 0
                          ? nullptr
                          : &host_experts_.emplace(file, tokens, std::min(threads, cores), arithmetic);
  const CacheSettings settings{tokens, arithmetic, has_room_to_pin(cached_bytes)};
  for (size_t index = 0; index < placement.companions.size(); ++index) {
    if (const Share& share = placement.companions[index]; !share.is_empty())
      companions_.emplace_back(file, placed, share, *device.companions[index], device, execution.stream, host,
                               settings);
  }
  if (placement.own.cache)
    placed.relay =
        cache_.emplace(file, placed, placement.own.cache, device, execution, *host, settings).relay_access();
}

void HostLayers::begin_step() {
  if (cache_) cache_->begin_step();
}

void HostLayers::run(const MoeLayer& layer) {
  const auto companion =
      std::ranges::find_if(companions_, [&](const Companion& one) { return one.holds(layer.index); });
  if (companion != companions_.end()) {
    companion->run(layer);
  } else if (cache_ && cache_->holds(layer.index)) {
    cache_->run(layer);
  } else {
    cpu_layers_.value().run(layer);
  }
  if (cache_) cache_->wake();
}

void HostLayers::check() {
  if (cache_) cache_->check();
}

std::vector<const ExpertCache*> HostLayers::caches() const {
  std::vector<const ExpertCache*> all;
  if (cache_) all.push_back(&*cache_);
  for (const Companion& companion : companions_) {
    if (const std::optional<ExpertCache>& cache = companion.cache()) all.push_back(&*cache);
  }
  return all;
}

CacheCounts HostLayers::counts() const {
  CacheCounts sum;
  for (const ExpertCache* cache : caches()) sum += cache->counts();
  return sum;
}

std::string HostLayers::remark() const {
  return std::ranges::all_of(caches(), &ExpertCache::is_pinned)
             ? ""
             : "; the experts are not pinned, so the CPU helps to copy them";
}

}  // namespace gatefuse::weights
