#include "decoder/placement.h"

#include <cmath>
#include <utility>

#include "base/host.h"
#include "decoder/allocation_limit.h"
#include "decoder/program.h"
#include "decoder/visits.h"

namespace gatefuse::decoder {
namespace {

// For the driver: recordings, code, and the rounding of allocations.
constexpr size_t reserved_bytes = size_t{384} << 20;

std::string size_text(size_t bytes) {
  const bool large = bytes >= 1'000'000'000;
  const auto hundredths = std::llround(static_cast<double>(bytes) / (large ? 1e7 : 1e4));
  return join_text(hundredths / 100, ".", hundredths / 10 % 10, hundredths % 10, large ? " GB" : " MB");
}

// Of a layer, apart from its inputs and its block.
template <class AnyLayer>
auto other_views(AnyLayer& layer) {
  std::vector views{&layer.norm, &layer.output.weight, &layer.output.bias};
  if (auto* delta = std::get_if<DeltaMixer>(&layer.mixer)) {
    views.insert(views.end(), {&delta->convolution, &delta->decay_bias, &delta->decay_scale, &delta->norm});
  } else {
    auto& attention = std::get<AttentionMixer>(layer.mixer);
    views.insert(views.end(), {&attention.q_norm, &attention.k_norm, &attention.sinks});
  }
  return views;
}

size_t bytes_of(const Tensor& tensor) { return tensor ? tensor.bytes() : 0; }

size_t mixer_bytes(const Layer& layer) {
  size_t bytes = 0;
  for (const Tensor* view : other_views(layer)) bytes += bytes_of(*view);
  for (const Projection& input : layer.inputs) bytes += bytes_of(input.weight) + bytes_of(input.bias);
  return bytes;
}

bool is_tied(const Model& model) { return model.output.data == model.embedding.data; }

class Uploader {
 public:
  explicit Uploader(Device& device) : device_(device) {}

  // The parts, one after the other along their first axis.
  Tensor joined(const std::vector<Tensor>& parts) {
    if (!parts.front()) return {};
    std::array<int64_t, max_rank> shape = parts.front().shape;
    shape[0] = 0;
    for (const Tensor& part : parts) shape[0] += part.shape[0];
    Tensor whole = Tensor::dense(nullptr, parts.front().type, std::span(shape).first(parts.front().rank));
    whole.data = memory.emplace_back(device_.allocate(whole.bytes())).get();
    std::byte* next = whole.at();
    for (const Tensor& part : parts) {
      device_.upload(next, part.data, part.bytes(), nullptr);
      next += part.bytes();
    }
    return whole;
  }

  void move(Tensor& view) { view = joined({view}); }

  // Neighbours of one type become one matmul.
  void move(std::vector<Projection>& inputs) {
    const auto kind = [](const Projection& one) {
      return std::tuple(one.weight.type, one.bias.rank, one.bias.type);
    };
    std::vector<Projection> merged;
    for (size_t first = 0, next = 0; first < inputs.size(); first = next) {
      std::vector<Tensor> weights;
      std::vector<Tensor> biases;
      for (; next < inputs.size() && kind(inputs[next]) == kind(inputs[first]); ++next) {
        weights.push_back(inputs[next].weight);
        biases.push_back(inputs[next].bias);
      }
      merged.push_back({joined(weights), joined(biases)});
    }
    inputs = std::move(merged);
  }

  void move(model::MoeBlock& block) {
    model::PlacedBlock placed = model::place(block, device_);
    for (Handle& handle : placed.memory) memory.push_back(std::move(handle));
    block = static_cast<const model::MoeBlock&>(placed);
  }

  std::vector<Handle> memory;

 private:
  Device& device_;
};

}  // namespace

std::string Placement::text(const Model& model, const DeviceInfo& device) const {
  std::string text =
      join_text(device.name, ": ", size_text(device_weight_bytes), " of weights, ", size_text(state_bytes),
                " of cache and ", size_text(other_bytes + visit_bytes), " of working memory");
  if (host_layers != 0) {
    text += join_text("; cpu: the experts of ", host_layers, " of ", model.layers.size(), " layers, ",
                      size_text(host_weight_bytes));
  }
  return device.passed_over.empty() ? text : join_text(text, "; ", device.passed_over);
}

size_t workspace_bytes(const Model& model, const Capacity& capacity, Arithmetic arithmetic,
                       const Device& device) {
  const Buffers buffers(model, capacity, [](size_t) { return nullptr; });
  const int tokens = capacity.chunk_tokens;
  size_t bytes = 0;
  for (const int sequences : {1, std::min(capacity.sequences, tokens)}) {
    Program program(model, buffers, device, arithmetic, {tokens, sequences, capacity.logit_rows()});
    program.embed();
    for (size_t layer = 0; layer < model.layers.size(); ++layer) {
      program.mix(layer);
      program.feed_forward(layer);
    }
    program.predict(0, capacity.logit_rows());
    for (const Operation& operation : program.operations)
      bytes = std::max(bytes, device.plan(operation).workspace_bytes);
  }
  return bytes;
}

Placement plan_placement(const Model& model, const Capacity& capacity, Arithmetic arithmetic,
                         const Device& device, int threads, std::optional<int> host_layers, size_t budget) {
  Placement placement;
  const Buffers buffers(model, capacity, [&](size_t bytes) {
    placement.other_bytes += bytes;
    return nullptr;
  });
  for (const LayerState& state : buffers.states) placement.state_bytes += state[0].bytes() + state[1].bytes();
  const size_t workspace = workspace_bytes(model, capacity, arithmetic, device);
  placement.other_bytes += workspace - placement.state_bytes;
  placement.device_weight_bytes =
      model.embedding.bytes() + model.output_norm.bytes() + (is_tied(model) ? 0 : model.output.bytes());
  for (const Layer& layer : model.layers)
    placement.device_weight_bytes += mixer_bytes(layer) + layer.block.bytes();

  const DeviceInfo& info = device.info();
  if (budget == 0) {
    const size_t free = info.host_memory ? host_memory_bytes() : device.free_memory();
    budget = info.memory_bytes == 0 ? SIZE_MAX : free - std::min(free / 4, reserved_bytes);
  }
  const auto with_host_layers = [&](Placement moved, bool visits) {
    const auto wants_more = [&] {
      return host_layers ? std::cmp_less(moved.host_layers, *host_layers) : moved.device_bytes() > budget;
    };
    while (!info.host_memory && moved.host_layers < model.layers.size() && wants_more()) {
      const model::MoeBlock& block = model.layers[moved.host_layers++].block;
      moved.device_weight_bytes -= block.bytes();
      moved.host_weight_bytes += block.bytes();
      if (visits && capacity.chunk_tokens >= fewest_visit_tokens(block, threads))
        moved.visit_bytes = std::max(moved.visit_bytes, visit_bytes(block));
    }
    return moved;
  };
  // A visit would give a token other bits than it has in a short pass.
  const Placement visiting = with_host_layers(placement, !arithmetic.batch_invariant);
  const bool can_visit = visiting.device_bytes() <= budget && visiting.visit_bytes <= info.largest_allocation;
  placement = can_visit ? visiting : with_host_layers(placement, false);
  const auto require_room = [&](const std::string& where, size_t needed, size_t room) {
    if (needed <= room) return;
    throw DoesNotFit(join_text("the model needs ", size_text(needed), " on ", where, ", which has room for ",
                               size_text(room), " (", placement.text(model, info), "; context ",
                               capacity.context, ", sequences ", capacity.sequences, ")"));
  };
  require_room(info.name, placement.device_bytes(), budget);
  if (const size_t room = host_memory_bytes(); room != 0)
    require_room("cpu", placement.host_weight_bytes, room);
  check_allocation_limit(model, capacity, placement, workspace, info);
  return placement;
}

std::vector<Handle> place_weights(Model& model, const Placement& placement, Device& device,
                                  const Progress& progress) {
  const size_t total = placement.device_weight_bytes;
  Uploader uploader(device);
  if (!device.info().host_memory) {
    size_t done = 0;
    for (Layer& layer : model.layers) {
      progress(done, total);
      done += mixer_bytes(layer);
      uploader.move(layer.inputs);
      for (Tensor* view : other_views(layer)) uploader.move(*view);
      if (std::cmp_less(&layer - model.layers.data(), placement.host_layers)) continue;
      done += layer.block.bytes();
      uploader.move(layer.block);
    }
    const bool tied = is_tied(model);
    uploader.move(model.embedding);
    uploader.move(model.output_norm);
    model.output = tied ? model.embedding : uploader.joined({model.output});
  }
  progress(total, total);
  return std::move(uploader.memory);
}

}  // namespace gatefuse::decoder
