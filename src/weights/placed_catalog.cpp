#include "weights/placed_catalog.h"

namespace gatefuse::weights {
namespace {

// The parts, one after the other along their first axis.
Tensor upload_joined(const std::vector<Tensor>& parts, Device& device, std::vector<Handle>& memory) {
  if (!parts.front()) return {};
  std::array<int64_t, max_rank> shape = parts.front().shape;
  shape[0] = 0;
  for (const Tensor& part : parts) shape[0] += part.shape[0];
  Tensor whole = Tensor::dense(nullptr, parts.front().type, std::span(shape).first(parts.front().rank));
  whole.data = memory.emplace_back(device.allocate(whole.bytes())).get();
  std::byte* next = whole.at();
  for (const Tensor& part : parts) {
    device.upload(next, part.data, part.bytes(), nullptr);
    next += part.bytes();
  }
  return whole;
}

// Neighbours of one type, and with the same scale or none, become one matmul.
Projections upload_merged(const Projections& group, Device& device, std::vector<Handle>& memory) {
  const auto kind = [](const Projection& one) {
    return std::tuple(one.weight.type, one.bias.rank, one.bias.type,
                      one.scale ? *static_cast<const float*>(one.scale.data) : 1.0F);
  };
  Projections merged;
  for (size_t first = 0, next = 0; first < group.size(); first = next) {
    std::vector<Tensor> matrices;
    std::vector<Tensor> biases;
    for (; next < group.size() && kind(group[next]) == kind(group[first]); ++next) {
      matrices.push_back(group[next].weight);
      biases.push_back(group[next].bias);
    }
    merged.push_back({upload_joined(matrices, device, memory), upload_joined(biases, device, memory),
                      upload_joined({group[first].scale}, device, memory)});
  }
  return merged;
}

using Announce = std::function<void(size_t bytes)>;

void place_feed_forwards(const Placement& placement, Device& device, PlacedCatalog& placed,
                         const Announce& announce) {
  std::vector<std::optional<Experts>> banks(placed.feed_forwards.size());
  for (const PoolLayout& pool : placement.cache.pools) {
    void* memory = placed.memory.emplace_back(device.allocate(pool.bytes())).get();
    for (const size_t layer : pool.layers)
      banks[layer] = banks_in(pool, memory, placed.feed_forwards[layer].weights.experts);
  }
  placed.homes.assign(placement.host_layers, Home::host);
  for (size_t layer = placement.host_layers; layer < banks.size(); ++layer) {
    placed.homes.push_back(banks[layer] ? Home::cache : Home::device);
    MoeBlock& block = placed.feed_forwards[layer];
    if (banks[layer]) block = without_experts(block);
    announce(block.bytes());
    PlacedBlock moved = place(block, device);
    for (Handle& handle : moved.memory) placed.memory.push_back(std::move(handle));
    block = static_cast<const MoeBlock&>(moved);
    if (const std::optional<Experts>& own = banks[layer]) block.weights.experts = *own;
  }
}

}  // namespace

PlacedCatalog place(const Catalog& catalog, const Placement& placement, Device& device,
                    const Progress& progress) {
  PlacedCatalog placed{catalog};
  const size_t total = placement.device_weight_bytes;
  size_t done = 0;
  const auto announce = [&](size_t bytes) {
    if (progress) progress(done, total);
    done += bytes;
  };
  if (!device.info().host_memory) {
    for (Tensor& tensor : placed.tensors) {
      announce(bytes_of(tensor));
      tensor = upload_joined({tensor}, device, placed.memory);
    }
    for (Projections& group : placed.projections) {
      announce(bytes_of(group));
      group = upload_merged(group, device, placed.memory);
    }
    place_feed_forwards(placement, device, placed, announce);
  }
  if (progress) progress(total, total);
  return placed;
}

}  // namespace gatefuse::weights
