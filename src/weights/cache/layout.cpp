#include "weights/cache/layout.h"

#include "device/arena.h"

namespace gatefuse::weights {
namespace {

// A vector has no stride, so the scales lie apart from the slots.
constexpr size_t most_scales = 3;

size_t aligned(size_t bytes) { return round_up(bytes, Arena::alignment); }

size_t slot_bytes_of(Experts experts) {
  size_t bytes = 0;
  for (const Tensor* part : parts_of(experts))
    bytes += part->rank == 1 ? 0 : aligned(part->bytes() / experts.count());
  return bytes;
}

class Pooler {
 public:
  Pooler(const Catalog& catalog, size_t largest_allocation)
      : blocks_(catalog.feed_forwards), largest_(largest_allocation) {}

  // Layers with experts of one size share a pool. A long step needs slots for two layers, so a pool that
  // would have fewer takes in layers with smaller experts.
  std::vector<PoolLayout> group(std::vector<size_t> layers, double share) const {
    std::ranges::stable_sort(layers, std::greater(),
                             [&](size_t layer) { return slot_bytes_of(experts(layer)); });
    const auto is_small = [&](const PoolLayout& pool) {
      return share * static_cast<double>(pool.layers.size()) < 2;
    };
    std::vector<PoolLayout> pools;
    for (const size_t layer : layers) {
      const size_t bytes = slot_bytes_of(experts(layer));
      if (pools.empty() || (bytes != pools.back().slot_bytes && !is_small(pools.back())))
        pools.push_back({.slot_bytes = bytes});
      pools.back().layers.push_back(layer);
    }
    if (pools.size() > 1 && is_small(pools.back())) {
      std::ranges::copy(pools.back().layers, std::back_inserter(pools[pools.size() - 2].layers));
      pools.pop_back();
    }
    for (PoolLayout& pool : pools) std::ranges::sort(pool.layers);
    return pools;
  }

  // Gives it that share of its experts as slots, in as many pools as the limits of a bank ask for.
  void add(const PoolLayout& group, double share, std::vector<PoolLayout>& pools) const {
    const auto most = static_cast<double>(std::clamp<size_t>(largest_ / padded(group), 1, max_experts));
    const double a_layer = share * static_cast<double>(experts_a_layer(group));
    const size_t count = group.layers.size();
    const auto most_layers =
        static_cast<size_t>(std::clamp(most / std::max(a_layer, 1e-9), 1.0, static_cast<double>(count)));
    const size_t parts = divide_up(count, most_layers);
    for (size_t part = 0; part < parts; ++part) {
      PoolLayout pool{.slot_bytes = group.slot_bytes};
      for (size_t index = count * part / parts; index < count * (part + 1) / parts; ++index)
        pool.layers.push_back(group.layers[index]);
      pool.slots = static_cast<int>(std::min(a_layer * static_cast<double>(pool.layers.size()), most));
      // The half that may be replaced must hold one token's experts.
      for (const size_t layer : pool.layers)
        pool.slots = std::max(pool.slots, 2 * blocks_[layer].weights.routing.top_k);
      pools.push_back(std::move(pool));
    }
  }

  // If it held all experts.
  size_t whole_bytes(const PoolLayout& group) const {
    return padded(group) * group.layers.size() * experts_a_layer(group);
  }

 private:
  static size_t padded(const PoolLayout& pool) { return pool.slot_bytes + most_scales * sizeof(float); }
  const Experts& experts(size_t layer) const { return blocks_[layer].weights.experts; }
  int64_t experts_a_layer(const PoolLayout& pool) const {
    int64_t most = 0;
    for (const size_t layer : pool.layers) most = std::max(most, experts(layer).count());
    return most;
  }

  std::span<const MoeBlock> blocks_;
  size_t largest_;
};

}  // namespace

size_t PoolLayout::bytes() const { return slots * (slot_bytes + most_scales * sizeof(float)); }

size_t CacheLayout::bytes() const {
  size_t sum = 0;
  for (const PoolLayout& pool : pools) sum += pool.bytes();
  return sum;
}

int64_t CacheLayout::slots() const {
  int64_t sum = 0;
  for (const PoolLayout& pool : pools) sum += pool.slots;
  return sum;
}

bool can_be_cached(const MoeBlock& block) {
  return block.weights.experts.count() > 1 && !block.weights.folds;
}

std::vector<Tensor*> parts_of(Experts& experts) {
  GateUp& pair = experts.gate_up;
  std::vector parts{&pair.gate,         &pair.up,         &experts.down,  &pair.gate_bias,    &pair.up_bias,
                    &experts.down_bias, &pair.gate_scale, &pair.up_scale, &experts.down_scale};
  std::erase_if(parts, [](const Tensor* part) { return part->empty(); });
  return parts;
}

size_t bytes_of_one(Experts experts) {
  size_t bytes = 0;
  for (const Tensor* part : parts_of(experts)) bytes += part->bytes() / experts.count();
  return bytes;
}

MoeBlock without_experts(MoeBlock block) {
  for (Tensor* part : parts_of(block.weights.experts)) *part = {};
  return block;
}

size_t bytes_of_all(const Experts& experts) { return bytes_of_one(experts) * experts.count(); }

CacheLayout lay_out_cache(const Catalog& catalog, size_t first, size_t end, size_t bytes,
                          size_t largest_allocation) {
  CacheLayout layout;
  std::vector<size_t> layers;
  for (size_t layer = first; layer < end; ++layer) {
    const MoeBlock& block = catalog.feed_forwards[layer];
    if (!can_be_cached(block)) continue;
    layers.push_back(layer);
    layout.file_bytes += bytes_of_all(block.weights.experts);
    layout.experts += block.weights.experts.count();
  }
  if (layers.empty()) return layout;
  const auto share_of = [&](size_t whole) {
    return std::min(static_cast<double>(bytes) / static_cast<double>(whole), 1.0);
  };
  const Pooler pooler(catalog, largest_allocation);
  const std::vector<PoolLayout> groups = pooler.group(layers, share_of(layout.file_bytes));
  size_t whole = 0;
  for (const PoolLayout& group : groups) whole += pooler.whole_bytes(group);
  for (const PoolLayout& group : groups) pooler.add(group, share_of(whole), layout.pools);
  return layout;
}

Experts banks_in(const PoolLayout& pool, void* memory, Experts experts) {
  const int64_t count = experts.count();
  const auto start = reinterpret_cast<uintptr_t>(memory);
  uintptr_t in_slot = start;
  uintptr_t after_slots = start + pool.slots * pool.slot_bytes;
  for (Tensor* part : parts_of(experts)) {
    const size_t bytes = part->bytes() / count;
    uintptr_t& next = part->rank == 1 ? after_slots : in_slot;
    part->data = reinterpret_cast<void*>(next);  // NOLINT(performance-no-int-to-ptr): a plan has no memory
    next += part->rank == 1 ? pool.slots * bytes : aligned(bytes);
    part->shape[0] = pool.slots;
    if (part->rank != 1) part->strides[0] = static_cast<int64_t>(pool.slot_bytes);
  }
  return experts;
}

}  // namespace gatefuse::weights
