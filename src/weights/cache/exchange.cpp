#include "weights/cache/exchange.h"

#include "device/arena.h"
#include "weights/cache/policy.h"

namespace gatefuse::weights {

Exchange::Exchange(const Catalog& catalog, const CacheLayout& layout, int tokens, const DeviceInfo& gpu,
                   void* device_memory, void* staging_memory)
    : relay_tokens(std::min(tokens, CachePolicy::most_short_tokens)) {
  int64_t top_k = 0;
  int64_t hidden = 0;
  int64_t copies = 0;
  for (const PoolLayout& pool : layout.pools) {
    for (const size_t layer : pool.layers) {
      MoeWeights own = catalog.feed_forwards[layer].weights;
      top_k = std::max<int64_t>(top_k, own.routing.top_k);
      hidden = std::max(hidden, own.experts.hidden_size());
      const int64_t experts = std::min(int64_t{relay_tokens} * own.routing.top_k, own.experts.count());
      copies = std::max(copies, experts * std::ssize(parts_of(own.experts)));
    }
  }
  const int64_t choices = tokens * top_k;
  const int64_t values = tokens * hidden;
  Arena device(device_memory);
  ids = device.take<int32_t>(choices);
  weights = device.take<float>(choices);
  places = device.take<int32_t>(choices);
  if (!gpu.relays) sums = device.take<float>(values);
  Arena staging(staging_memory);
  host = {.x = staging.take<float>(values),
          .ids = staging.take<int32_t>(choices),
          .weights = staging.take<float>(choices),
          .places = staging.take<int32_t>(choices),
          .sums = staging.take<float>(values)};
  relay = {.signals = staging.take<Relay::Signals>(1),
           .x = host.x,
           .ids = host.ids,
           .weights = host.weights,
           .places = host.places,
           .copies = staging.take<Copy>(copies),
           .sums = host.sums,
           .notes = device.take<Relay::Notes>(1),
           .noted_copies = device.take<Copy>(copies)};
  relay_choices = relay_tokens * top_k;
  device_bytes = device.bytes();
  staging_bytes = staging.bytes();
}

}  // namespace gatefuse::weights
