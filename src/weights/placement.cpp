#include "weights/placement.h"

#include <utility>

#include "device/shared_memory.h"
#include "weights/cache/exchange.h"
#include "weights/visits.h"

namespace gatefuse::weights {
namespace {

size_t less(size_t bytes, size_t taken) { return bytes - std::min(bytes, taken); }

// Some Vulkan drivers limit one allocation to 2 or 4 GiB, however much memory is free.
void require_allocation(const DeviceInfo& device, size_t bytes, const char* what, const char* remedy) {
  if (bytes <= device.largest_allocation) return;
  fail(Status::out_of_memory, what, " needs ", bytes, " bytes in one piece, and the driver of ", device.name,
       " allows ", device.largest_allocation, "; ", remedy);
}

size_t own_layers(const Catalog& catalog) {
  return catalog.feed_forwards.size() - catalog.draft_feed_forwards;
}

void check_allocations(const Catalog& catalog, const Placement& placement, const DeviceInfo& device) {
  for (const Tensor& tensor : catalog.tensors)
    require_allocation(device, bytes_of(tensor), "a matrix of the model",
                       "take a smaller quantization, or another --device");
  for (size_t layer = placement.host_layers; layer < catalog.feed_forwards.size(); ++layer) {
    MoeBlock block = catalog.feed_forwards[layer];
    if (placement.cache && layer < own_layers(catalog) && can_be_cached(block))
      block = without_experts(block);
    // The copy is dropped, so any address will do.
    std::byte* anywhere = block.weights.router.at();
    for (const Transfer& piece : relocate(block, [&](size_t) { return anywhere; }))
      require_allocation(device, piece.bytes, "a bank of experts",
                         "keep them on the CPU with --cpu-experts all");
  }
}

class Placer {
 public:
  Placer(const Catalog& catalog, const Device& device, const PlacementWishes& wishes)
      : catalog_(catalog), device_(device), wishes_(wishes), layers_(own_layers(catalog)) {
    for (const Tensor& tensor : catalog.tensors) all_bytes_ += bytes_of(tensor);
    for (const Projections& group : catalog.projections) all_bytes_ += bytes_of(group);
    for (const MoeBlock& block : catalog.feed_forwards)
      bytes_before_.push_back(bytes_before_.back() + block.bytes());
    all_bytes_ += bytes_before_.back();
  }

  Placement place() const {
    Placement whole = without_cache(0);
    if (device_.info().host_memory) return whole;
    if (!wishes_.host_layers) {
      if (wishes_.cache_bytes == 0 && fits(whole)) return whole;
      // In shared memory a cache would hold a second copy of its experts, so it must be asked for.
      if (wishes_.cache_bytes != 0 || !shares_memory(device_)) {
        if (Placement cached = with_cache(); fits(cached) || (wishes_.keeps_cache && cached.cache))
          return cached;
      }
    }
    // A visit would give a token other bits than it has in a short step.
    Placement visited = with_host_layers(!wishes_.arithmetic.batch_invariant);
    if (fits(visited) && visited.visit_bytes <= device_.info().largest_allocation) return visited;
    return with_host_layers(false);
  }

 private:
  bool fits(const Placement& placement) const { return placement.device_bytes() <= wishes_.room; }

  Placement with_host_layers(bool may_visit) const {
    size_t room_to_visit = 0;
    for (size_t count = 0;; ++count) {
      if (count == layers_ || !wishes_.host_layers || std::cmp_greater_equal(count, *wishes_.host_layers)) {
        Placement placement = without_cache(count);
        placement.visit_bytes = room_to_visit;
        if (count == layers_ || wishes_.host_layers || fits(placement)) return placement;
      }
      const MoeBlock& block = catalog_.feed_forwards[count];
      if (may_visit && wishes_.tokens >= fewest_visit_tokens(block, wishes_.threads))
        room_to_visit = std::max(room_to_visit, visit_bytes(block));
    }
  }

  Placement without_cache(size_t host_layers) const {
    return {.host_layers = host_layers,
            .device_weight_bytes = all_bytes_ - bytes_before_[host_layers],
            .host_weight_bytes = bytes_before_[host_layers]};
  }

  // Its slots take seven eighths of the room that the rest leaves.
  Placement with_cache() const {
    const auto lay_out = [&](size_t bytes) {
      return lay_out_cache(catalog_, 0, layers_, bytes, device_.info().largest_allocation);
    };
    Placement placement = without_cache(0);
    const CacheLayout least = lay_out(0);
    if (!least) return placement;
    placement.device_weight_bytes -= least.file_bytes;
    placement.exchange_bytes = Exchange(catalog_, least, wishes_.tokens, device_.info()).device_bytes;
    placement.cache =
        lay_out(wishes_.cache_bytes != 0 ? wishes_.cache_bytes
                                         : less(wishes_.room, placement.device_bytes()) / 8 * 7);
    return placement;
  }

  const Catalog& catalog_;
  const Device& device_;
  const PlacementWishes& wishes_;
  size_t layers_;
  size_t all_bytes_ = 0;
  std::vector<size_t> bytes_before_{0};  // each feed-forward block
};

}  // namespace

size_t bytes_of(const Tensor& tensor) { return tensor ? tensor.bytes() : 0; }

size_t bytes_of(const Projections& group) {
  size_t bytes = 0;
  for (const Projection& one : group)
    bytes += bytes_of(one.weight) + bytes_of(one.bias) + bytes_of(one.scale);
  return bytes;
}

Placement plan_placement(const Catalog& catalog, const Device& device, const PlacementWishes& wishes) {
  Placement placement = Placer(catalog, device, wishes).place();
  if (!device.info().host_memory) check_allocations(catalog, placement, device.info());
  return placement;
}

void fill_room(Placement& placement, const Catalog& catalog, const DeviceInfo& device, size_t room) {
  const size_t taken = placement.device_bytes() - placement.cache.bytes();
  placement.cache =
      lay_out_cache(catalog, 0, own_layers(catalog), less(room, taken), device.largest_allocation);
}

size_t added_workspace_bytes(const CacheLayout& cache, const Catalog& catalog, const Device& device,
                             int tokens, Arithmetic arithmetic) {
  size_t bytes = 0;
  for (const PoolLayout& pool : cache.pools) {
    for (const size_t index : pool.layers) {
      const MoeBlock& block = catalog.feed_forwards[index];
      const Tensor x = Tensor::dense(nullptr, Type::f32, {tokens, block.weights.experts.hidden_size()});
      MoeLayer layer = block.block(x, x, arithmetic);
      const size_t with_own = device.plan(layer).workspace_bytes;
      layer.weights.experts = banks_in(pool, nullptr, layer.weights.experts);
      layer.cached.places = Tensor::dense(nullptr, Type::i32, {tokens, layer.weights.routing.top_k});
      bytes = std::max(bytes, less(device.plan(layer).workspace_bytes, with_own));
    }
  }
  return bytes;
}

}  // namespace gatefuse::weights
