// Which weights lie on which GPU, which pass through an expert cache, and which stay on the host.
#pragma once

#include <optional>

#include "weights/cache/layout.h"

namespace gatefuse::weights {

// The feed-forward blocks that one GPU runs.
struct Share {
  size_t first_layer = 0;
  size_t end_layer = 0;
  CacheLayout cache;         // unless all their experts fit
  size_t weight_bytes = 0;   // without the experts that the cache serves
  size_t working_bytes = 0;  // the cache's, and on a companion all that a step needs

  bool is_empty() const { return first_layer == end_layer; }
  size_t bytes() const { return weight_bytes + cache.bytes() + working_bytes; }
};

// The host has the first layers, the device's companions the next, and the device the last and all other
// weights.
struct Placement {
  size_t host_layers = 0;  // whose feed-forward blocks run on the CPU
  std::vector<Share> companions;
  Share own;
  size_t device_weight_bytes = 0;  // with those of its own share
  size_t host_weight_bytes = 0;
  size_t visit_bytes = 0;  // room for one of the host's blocks, if long steps bring them over

  size_t device_bytes() const {
    return device_weight_bytes + own.cache.bytes() + own.working_bytes + visit_bytes;
  }
  size_t cached_file_bytes() const;  // of the experts that all caches serve
  int64_t cache_slots() const;
  // Whether the host takes part in a step.
  bool needs_host() const { return own.first_layer != 0 || own.cache; }
};

struct PlacementWishes {
  size_t room = 0;  // on the device
  std::vector<size_t> companion_rooms;
  // With a count there is no cache. Without one, layers stay on the host only if a cache cannot make the rest
  // fit.
  std::optional<int> host_layers;
  size_t cache_bytes = 0;  // asks each GPU for a cache of this size, even if all would fit
  int tokens = 1;          // the most in a step
  int threads = 1;
  Arithmetic arithmetic;
};

// The result may need more than the device's room. Its own cache leaves an eighth of what it could take, for
// the context. Throws Status::out_of_memory if a driver cannot allocate one of the weights.
Placement plan_placement(const Catalog& catalog, const Device& device, const PlacementWishes& wishes);
// Gives the device's cache what is left of the room.
void fill_room(Placement& placement, const Catalog& catalog, const DeviceInfo& device, size_t room);
// What the blocks of a share need for a step.
size_t workspace_bytes_of(const Share& share, const Catalog& catalog, const Device& device, int tokens,
                          Arithmetic arithmetic);

size_t bytes_of(const Tensor& tensor);
size_t bytes_of(const Projections& group);

// Gets the bytes done and their total.
using Progress = std::function<void(size_t done, size_t total)>;

}  // namespace gatefuse::weights
