#include "weights/placement.h"

#include <utility>

#include "weights/visits.h"

namespace gatefuse::weights {
namespace {

size_t bytes_of(const Tensor& tensor) { return tensor ? tensor.bytes() : 0; }

size_t bytes_of(const Projections& group) {
  size_t bytes = 0;
  for (const Projection& one : group)
    bytes += bytes_of(one.weight) + bytes_of(one.bias) + bytes_of(one.scale);
  return bytes;
}

// Some Vulkan drivers limit one allocation to 2 or 4 GiB, however much memory is free.
void check_allocations(const Catalog& catalog, size_t host_layers, const DeviceInfo& device) {
  const auto require = [&](size_t bytes, const char* what, const char* remedy) {
    if (bytes <= device.largest_allocation) return;
    fail(Status::out_of_memory, what, " needs ", bytes, " bytes in one piece, and the driver of ",
         device.name, " allows ", device.largest_allocation, "; ", remedy);
  };
  for (const Tensor& tensor : catalog.tensors)
    require(bytes_of(tensor), "a matrix of the model", "take a smaller quantization, or another --device");
  for (MoeBlock block : std::span(catalog.feed_forwards).subspan(host_layers)) {
    // The copy is dropped, so any address will do.
    std::byte* anywhere = block.weights.router.at();
    for (const Transfer& piece : relocate(block, [&](size_t) { return anywhere; }))
      require(piece.bytes, "a bank of experts", "keep them on the CPU with --cpu-experts all");
  }
}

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

Placement with_host_layers(Placement placement, const Catalog& catalog, const PlacementWishes& wishes) {
  const auto wants_more = [&] {
    return wishes.host_layers ? std::cmp_less(placement.host_layers, *wishes.host_layers)
                              : placement.device_bytes() > wishes.room;
  };
  while (placement.host_layers < catalog.feed_forwards.size() && wants_more()) {
    const MoeBlock& block = catalog.feed_forwards[placement.host_layers++];
    placement.device_weight_bytes -= block.bytes();
    placement.host_weight_bytes += block.bytes();
    if (wishes.visiting_tokens >= fewest_visit_tokens(block, wishes.threads))
      placement.visit_bytes = std::max(placement.visit_bytes, visit_bytes(block));
  }
  return placement;
}

}  // namespace

Placement plan_placement(const Catalog& catalog, const DeviceInfo& device, const PlacementWishes& wishes) {
  Placement whole;
  for (const Tensor& tensor : catalog.tensors) whole.device_weight_bytes += bytes_of(tensor);
  for (const Projections& group : catalog.projections) whole.device_weight_bytes += bytes_of(group);
  for (const MoeBlock& block : catalog.feed_forwards) whole.device_weight_bytes += block.bytes();
  if (device.host_memory) return whole;

  Placement placement = with_host_layers(whole, catalog, wishes);
  if (placement.device_bytes() > wishes.room || placement.visit_bytes > device.largest_allocation)
    placement = with_host_layers(whole, catalog, {wishes.room, wishes.host_layers});
  check_allocations(catalog, placement.host_layers, device);
  return placement;
}

PlacedCatalog place(const Catalog& catalog, const Placement& placement, Device& device,
                    const Progress& progress) {
  PlacedCatalog placed{catalog};
  placed.host_layers = placement.host_layers;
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
    for (MoeBlock& block : std::span(placed.feed_forwards).subspan(placed.host_layers)) {
      announce(block.bytes());
      PlacedBlock moved = place(block, device);
      for (Handle& handle : moved.memory) placed.memory.push_back(std::move(handle));
      block = static_cast<const MoeBlock&>(moved);
    }
  }
  if (progress) progress(total, total);
  return placed;
}

}  // namespace gatefuse::weights
