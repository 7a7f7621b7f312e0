// Which weights lie on the GPU, which pass through an expert cache, and which stay on the host.
#pragma once

#include <optional>

#include "weights/cache/layout.h"

namespace gatefuse::weights {

// Of one device's weights.
struct Placement {
  size_t host_layers = 0;          // the first ones, whose feed-forward blocks run on the CPU
  CacheLayout cache;               // unless all experts fit
  size_t device_weight_bytes = 0;  // without the experts that the cache serves
  size_t host_weight_bytes = 0;
  size_t exchange_bytes = 0;  // the cache's working memory
  size_t visit_bytes = 0;     // room for one of the host's blocks, if long steps bring them over

  size_t device_bytes() const { return device_weight_bytes + cache.bytes() + exchange_bytes + visit_bytes; }
  // Whether the host takes part in a step.
  bool needs_host() const { return host_layers != 0 || cache; }
};

struct PlacementWishes {
  size_t room = 0;  // on the device
  // With a count there is no cache. Without one, layers stay on the host only if a cache cannot make the rest
  // fit.
  std::optional<int> host_layers;
  size_t cache_bytes = 0;    // asks for a cache of this size, even if all would fit
  bool keeps_cache = false;  // even if it does not fit, since the caller can make more room
  int tokens = 1;            // the most in a step
  int threads = 1;
  Arithmetic arithmetic;
};

// The result may need more than the device's room. Its cache leaves an eighth of what it could take, for
// the context. Throws Status::out_of_memory if a driver cannot allocate one of the weights.
Placement plan_placement(const Catalog& catalog, const Device& device, const PlacementWishes& wishes);
// Gives the device's cache what is left of the room.
void fill_room(Placement& placement, const Catalog& catalog, const DeviceInfo& device, size_t room);
// How much more workspace a layer needs with the cache's banks than with its own.
size_t added_workspace_bytes(const CacheLayout& cache, const Catalog& catalog, const Device& device,
                             int tokens, Arithmetic arithmetic);

size_t bytes_of(const Tensor& tensor);
size_t bytes_of(const Projections& group);

// Gets the bytes done and their total.
using Progress = std::function<void(size_t done, size_t total)>;

}  // namespace gatefuse::weights
