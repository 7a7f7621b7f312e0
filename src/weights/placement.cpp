#include "weights/placement.h"

#include <numeric>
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

void check_allocations(const Catalog& catalog, const Share& share, const DeviceInfo& device) {
  for (size_t layer = share.first_layer; layer < share.end_layer; ++layer) {
    MoeBlock block = catalog.feed_forwards[layer];
    if (share.cache && can_be_cached(block)) block = without_experts(block);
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
      : catalog_(catalog),
        device_(device),
        wishes_(wishes),
        layers_(catalog.feed_forwards.size() - catalog.draft_feed_forwards) {
    for (const Tensor& tensor : catalog.tensors) other_bytes_ += bytes_of(tensor);
    for (const Projections& group : catalog.projections) other_bytes_ += bytes_of(group);
    for (const MoeBlock& block : catalog.feed_forwards)
      bytes_before_.push_back(bytes_before_.back() + block.bytes());
    other_bytes_ += bytes_before_.back() - bytes_before_[layers_];
  }

  Placement place() const {
    if (device_.info().host_memory)
      return {.own = whole(0, layers_), .device_weight_bytes = other_bytes_ + bytes_before_[layers_]};
    if (!wishes_.host_layers) {
      // In shared memory a cache would hold a second copy of its experts, so it must be asked for.
      const bool may_cache = wishes_.cache_bytes != 0 || !shares_memory(device_);
      if (Placement cached = share_out(0, may_cache); fits(cached)) return cached;
    }
    // A visit would give a token other bits than it has in a short step.
    Placement visited = with_host_layers(!wishes_.arithmetic.batch_invariant);
    if (fits(visited) && visited.visit_bytes <= device_.info().largest_allocation) return visited;
    return with_host_layers(false);
  }

 private:
  bool fits(const Placement& placement) const { return placement.device_bytes() <= wishes_.room; }

  Share whole(size_t first, size_t end) const {
    return {
        .first_layer = first, .end_layer = end, .weight_bytes = bytes_before_[end] - bytes_before_[first]};
  }

  Placement with_host_layers(bool may_visit) const {
    size_t room_to_visit = 0;
    for (size_t count = 0;; ++count) {
      if (count == layers_ || !wishes_.host_layers || std::cmp_greater_equal(count, *wishes_.host_layers)) {
        Placement placement = share_out(count, false);
        placement.visit_bytes = room_to_visit;
        if (count == layers_ || wishes_.host_layers || fits(placement)) return placement;
      }
      const MoeBlock& block = catalog_.feed_forwards[count];
      if (may_visit && wishes_.tokens >= fewest_visit_tokens(block, wishes_.threads))
        room_to_visit = std::max(room_to_visit, visit_bytes(block));
    }
  }

  // Each GPU gets as much of the layers as it has of the room.
  Placement share_out(size_t host_layers, bool may_cache) const {
    Placement placement{.host_layers = host_layers, .host_weight_bytes = bytes_before_[host_layers]};
    const size_t own_room = less(wishes_.room, other_bytes_);
    const std::vector<size_t>& rooms = wishes_.companion_rooms;
    double room_left = std::accumulate(rooms.begin(), rooms.end(), static_cast<double>(own_room));
    size_t first = host_layers;
    for (size_t index = 0; index < rooms.size(); ++index) {
      const auto room = static_cast<double>(rooms[index]);
      const auto bytes_left = static_cast<double>(whole(first, layers_).weight_bytes);
      const size_t end = end_nearest(first, bytes_left * room / std::max(room_left, 1.0));
      // A cache would serve no better than the next GPU, if that has the room.
      const bool needs_cache = may_cache && (wishes_.cache_bytes != 0 || bytes_left > room_left);
      first = placement.companions.emplace_back(companion_share(index, first, end, needs_cache)).end_layer;
      room_left -= room;
    }
    placement.own = whole(first, layers_);
    if (may_cache && (wishes_.cache_bytes != 0 || placement.own.weight_bytes > own_room)) {
      add_cache(placement.own, device_.info(), own_room, 7);
    }
    placement.device_weight_bytes = other_bytes_ + placement.own.weight_bytes;
    return placement;
  }

  size_t end_nearest(size_t first, double bytes) const {
    size_t end = first;
    while (end < layers_ && static_cast<double>(whole(first, end).weight_bytes +
                                                whole(first, end + 1).weight_bytes) < 2 * bytes)
      ++end;
    return end;
  }

  // As many of those layers as fit.
  Share companion_share(size_t index, size_t first, size_t end, bool may_cache) const {
    const Device& companion = *device_.companions[index];
    const size_t room = wishes_.companion_rooms[index];
    for (; end > first; --end) {
      Share share = whole(first, end);
      const auto step_bytes = [&] {
        const int64_t hidden = catalog_.feed_forwards[first].weights.experts.hidden_size();
        return wishes_.tokens * row_bytes(Type::f32, hidden) +
               workspace_bytes_of(share, catalog_, companion, wishes_.tokens, wishes_.arithmetic);
      };
      // The workspace depends a little on the slots, so the second round corrects the first.
      size_t working = step_bytes();
      for (int round = 0;
           round < 2 && may_cache && (wishes_.cache_bytes != 0 || share.bytes() + working > room); ++round) {
        share = whole(first, end);
        add_cache(share, companion.info(), less(room, working), 8);
        working = step_bytes();
      }
      share.working_bytes += working;
      if (share.bytes() <= room) return share;
    }
    return whole(first, first);
  }

  // Its slots take so many eighths of the room that the rest of the share leaves.
  void add_cache(Share& share, const DeviceInfo& device, size_t room, size_t eighths) const {
    const auto lay_out = [&](size_t bytes) {
      return lay_out_cache(catalog_, share.first_layer, share.end_layer, bytes, device.largest_allocation);
    };
    const CacheLayout least = lay_out(0);
    if (!least) return;
    share.weight_bytes -= least.file_bytes;
    share.working_bytes = Exchange(catalog_, least, wishes_.tokens).device_bytes;
    share.cache =
        lay_out(wishes_.cache_bytes != 0 ? wishes_.cache_bytes : less(room, share.bytes()) / 8 * eighths);
  }

  const Catalog& catalog_;
  const Device& device_;
  const PlacementWishes& wishes_;
  size_t layers_;
  size_t other_bytes_ = 0;               // of all that cannot leave the device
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

size_t Placement::cached_file_bytes() const {
  size_t bytes = own.cache.file_bytes;
  for (const Share& share : companions) bytes += share.cache.file_bytes;
  return bytes;
}

int64_t Placement::cache_slots() const {
  int64_t slots = own.cache.slots();
  for (const Share& share : companions) slots += share.cache.slots();
  return slots;
}

Placement plan_placement(const Catalog& catalog, const Device& device, const PlacementWishes& wishes) {
  Placement placement = Placer(catalog, device, wishes).place();
  const DeviceInfo& info = device.info();
  if (info.host_memory) return placement;
  for (const Tensor& tensor : catalog.tensors)
    require_allocation(info, bytes_of(tensor), "a matrix of the model",
                       "take a smaller quantization, or another --device");
  check_allocations(catalog, placement.own, info);
  check_allocations(catalog, {placement.own.end_layer, catalog.feed_forwards.size()}, info);
  for (size_t index = 0; index < placement.companions.size(); ++index)
    check_allocations(catalog, placement.companions[index], device.companions[index]->info());
  return placement;
}

void fill_room(Placement& placement, const Catalog& catalog, const DeviceInfo& device, size_t room) {
  Share& own = placement.own;
  const size_t taken = placement.device_bytes() - own.cache.bytes();
  own.cache =
      lay_out_cache(catalog, own.first_layer, own.end_layer, less(room, taken), device.largest_allocation);
}

size_t workspace_bytes_of(const Share& share, const Catalog& catalog, const Device& device, int tokens,
                          Arithmetic arithmetic) {
  const auto layer_of = [&](size_t index) {
    const MoeBlock& block = catalog.feed_forwards[index];
    const Tensor x = Tensor::dense(nullptr, Type::f32, {tokens, block.weights.experts.hidden_size()});
    return block.block(x, x, arithmetic);
  };
  size_t bytes = 0;
  for (size_t index = share.first_layer; index < share.end_layer; ++index)
    bytes = std::max(bytes, device.plan(layer_of(index)).workspace_bytes);
  for (const PoolLayout& pool : share.cache.pools) {
    for (const size_t index : pool.layers) {
      MoeLayer layer = layer_of(index);
      layer.weights.experts = banks_in(pool, nullptr, layer.weights.experts);
      layer.cached.places = Tensor::dense(nullptr, Type::i32, {tokens, layer.weights.routing.top_k});
      bytes = std::max(bytes, device.plan(layer).workspace_bytes);
    }
  }
  return bytes;
}

}  // namespace gatefuse::weights
