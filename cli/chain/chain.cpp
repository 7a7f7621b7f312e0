#include "chain/chain.h"

#include <cmath>
#include <map>

#include "models/moe_layers.h"
#include "progress.h"
#include "synthetic/weights.h"

namespace gatefuse::cli {
namespace {

constexpr float deviation = 0.02F;

class BlockMaker {
 public:
  BlockMaker(const Shape& shape, int64_t layers, std::vector<HostTensor>& storage)
      : shape_(shape), layers_(layers), storage_(storage) {}

  weights::MoeBlock make(int64_t layer) {
    const int64_t hidden = shape_.hidden;
    const int64_t experts = shape_.experts;
    weights::MoeBlock block{.norm_weight = floats({hidden}, 0, 1), .residual_scale = shape_.residual_scale};
    MoeWeights& weights = block.weights;
    weights.router = floats({experts, hidden}, deviation);
    weights.routing = shape_.routing;
    if (shape_.selection_bias) weights.routing.bias = floats({experts}, 0.001F);

    GateUp& gate_up = weights.experts.gate_up;
    gate_up.activation.kind = shape_.activation;
    gate_up.gate = bank("gate", shape_.gate_up_type(), layer, experts, shape_.ffn, hidden);
    gate_up.up = bank("up", shape_.gate_up_type(), layer, experts, shape_.ffn, hidden);
    weights.experts.down =
        bank("down", shape_.down_type(layer, shape_.ffn), layer, experts, hidden, shape_.ffn);
    if (shape_.biases) {
      weights.router_bias = floats({experts}, deviation);
      gate_up.gate_bias = floats({experts, shape_.ffn}, deviation);
      gate_up.up_bias = floats({experts, shape_.ffn}, deviation);
      weights.experts.down_bias = floats({experts, hidden}, deviation);
    }
    if (const int64_t ffn = shape_.shared_ffn; ffn != 0) {
      weights.shared = {
          bank("shared gate", shape_.gate_up_type(), layer, 1, ffn, hidden).select(0, 0),
          bank("shared up", shape_.gate_up_type(), layer, 1, ffn, hidden).select(0, 0),
          bank("shared down", shape_.down_type(layer, ffn), layer, 1, hidden, ffn).select(0, 0)};
      if (shape_.shared_router) weights.shared.router = floats({hidden}, deviation);
    }
    return block;
  }

 private:
  Tensor floats(std::initializer_list<int64_t> shape, float spread, float mean = 0) {
    return storage_.emplace_back(synthetic::gaussian(Type::f32, shape, random_, spread, mean)).view();
  }

  // Each expert of the chain starts one row further into the pool, so no two give the same result.
  Tensor bank(const std::string& role, Type type, int64_t layer, int64_t experts, int64_t rows,
              int64_t columns) {
    Tensor& pool = pools_[{role, type}];
    if (!pool) {
      storage_.push_back(synthetic::weights(type, {rows + layers_ * experts, columns}, random_, deviation));
      pool = storage_.back().view();
    }
    Tensor windows = pool.slice(0, layer * experts, rows).repeat(0, experts);
    windows.strides[0] = pool.row_bytes();
    return windows;
  }

  const Shape& shape_;
  int64_t layers_;
  std::vector<HostTensor>& storage_;
  std::map<std::pair<std::string, Type>, Tensor> pools_;
  synthetic::Random random_{1};
};

// Every matrix of a made-up tensor is contiguous.
weights::PlacedBlock copy_to(Device& device, const weights::MoeBlock& block) {
  weights::PlacedBlock placed{block};
  auto& [router, router_bias, routing, experts, shared, folds] = placed.weights;
  for (Tensor* tensor :
       {&placed.norm_weight, &router, &router_bias, &routing.bias, &experts.gate_up.gate, &experts.gate_up.up,
        &experts.gate_up.gate_bias, &experts.gate_up.up_bias, &experts.down, &experts.down_bias, &shared.gate,
        &shared.up, &shared.down, &shared.router}) {
    if (!*tensor) continue;
    const Handle& memory = placed.memory.emplace_back(device.allocate(tensor->bytes()));
    const Tensor copy =
        Tensor::dense(memory.get(), tensor->type, std::span(tensor->shape).first(tensor->rank));
    const int64_t matrices = tensor->rank == 3 ? tensor->shape[0] : 1;
    for (int64_t index = 0; index < matrices; ++index) {
      device.upload(copy.at(index), tensor->at(index), tensor->bytes() / matrices, nullptr);
    }
    *tensor = copy;
  }
  return placed;
}

double total_bytes(std::initializer_list<Tensor> tensors) {
  double bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor ? static_cast<double>(tensor.bytes()) : 0;
  return bytes;
}

}  // namespace

std::vector<MoeWeights> Chain::weights() const {
  std::vector<MoeWeights> all;
  all.reserve(blocks.size());
  for (const weights::MoeBlock& block : blocks) all.push_back(block.weights);
  return all;
}

std::vector<weights::PlacedBlock> Chain::place(Device& device) const {
  std::vector<weights::PlacedBlock> placed;
  for (const weights::MoeBlock& block : blocks) {
    show_progress("placing the weights", placed.size(), blocks.size());
    placed.push_back(file ? weights::place(block, device) : copy_to(device, block));
  }
  return placed;
}

Chain make_chain(const Shape& shape, int64_t layers) {
  Chain chain{shape.name};
  BlockMaker maker(shape, layers, chain.pools);
  for (int64_t layer = 0; layer < layers; ++layer) chain.blocks.push_back(maker.make(layer));
  return chain;
}

Chain load_chain(const std::string& path, std::optional<int> first_layer, int64_t most_layers) {
  const auto file = std::make_shared<const gguf::File>(path);
  // The loader says why a file or a layer has no experts.
  Chain chain{path, {models::load_moe_block(*file, first_layer)}, file};
  const std::vector<int> layers = models::moe_layers(*file);
  chain.first_layer = first_layer ? *first_layer : layers.front();
  for (const int layer : layers) {
    if (layer > chain.first_layer && std::ssize(chain.blocks) < most_layers) {
      chain.blocks.push_back(models::load_moe_block(*file, layer));
    }
  }
  return chain;
}

HostTensor make_input(int64_t tokens, int64_t hidden, double skew) {
  synthetic::Random random(2);
  const HostTensor common = synthetic::gaussian(Type::f32, {hidden}, random, static_cast<float>(skew));
  HostTensor input = synthetic::gaussian(Type::f32, {tokens, hidden}, random);
  const auto scale = static_cast<float>(1 / std::hypot(1.0, skew));
  for (int64_t token = 0; token < tokens; ++token) {
    float* row = input.data<float>() + token * hidden;
    for (int64_t column = 0; column < hidden; ++column) {
      row[column] = (row[column] + common.data<float>()[column]) * scale;
    }
  }
  return input;
}

double bytes_read(const MoeWeights& weights, double experts) {
  const GateUp& gate_up = weights.experts.gate_up;
  const double banks = total_bytes({gate_up.gate, gate_up.up, weights.experts.down});
  return banks * experts / static_cast<double>(weights.experts.count()) +
         total_bytes({weights.router, weights.shared.gate, weights.shared.up, weights.shared.down});
}

double operations_per_token(const MoeWeights& weights) {
  const int64_t shared_ffn = weights.shared.gate ? weights.shared.gate.shape[0] : 0;
  const int64_t ffn = weights.routing.top_k * weights.experts.ffn_size() + shared_ffn;
  return 6.0 * static_cast<double>(ffn * weights.experts.hidden_size());
}

}  // namespace gatefuse::cli
