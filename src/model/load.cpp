#include "model/load.h"

#include <algorithm>
#include <charconv>
#include <climits>

#include "base/text.h"
#include "model/architecture.h"
#include "model/variants.h"

namespace gatefuse::model {
namespace {

constexpr int64_t any = Checker::any;

// N for a tensor named blk.N.ffn_down_exps.weight or blk.N.ffn_gate_inp.weight, and otherwise -1.
int moe_layer_of(std::string_view name) {
  int layer = -1;
  if (!name.starts_with("blk.")) return -1;
  const char* end = name.data() + name.size();
  const std::string_view rest(std::from_chars(name.data() + 4, end, layer).ptr, end);
  return rest == ".ffn_down_exps.weight" || rest == ".ffn_gate_inp.weight" ? layer : -1;
}

// The first of the layers that may have experts, and their end.
std::pair<int, int> layer_range(const gguf::File& file) {
  const LayerReader keys(file, file.text("general.architecture").value_or(""));
  const int blocks = keys.integer("block_count", 0, INT_MAX, INT_MAX);
  return {keys.integer("leading_dense_block_count", 0, INT_MAX, 0),
          blocks - keys.integer("nextn_predict_layers", 0, blocks, 0)};
}

int choose_layer(const gguf::File& file, std::optional<int> layer) {
  // Listing all layers for each of them would take quadratic time.
  const auto [first, end] = layer_range(file);
  if (layer && *layer >= first && *layer < end &&
      file.find_tensor(join_text("blk.", *layer, ".ffn_gate_inp.weight")) != nullptr)
    return *layer;
  const std::vector<int> layers = moe_layers(file);
  if (layers.empty()) {
    fail(Status::invalid_argument, file.label(), ": the model has no MoE layer (its architecture is ",
         in_quotes(file.text("general.architecture").value_or("")),
         "); it can only run whole, as with gatefuse-llm");
  }
  if (layer && !std::binary_search(layers.begin(), layers.end(), *layer)) {
    fail(Status::invalid_argument, file.label(), ": layer: expected one of the MoE layers, ",
         ranges_text(layers), ", got ", *layer);
  }
  return layer.value_or(layers.front());
}

// The first GLM-4.7-Flash files are deepseek2 with no gating function. Their sizes tell them apart.
bool is_early_glm_flash(const gguf::File& file) {
  const gguf::TensorInfo* embedding = file.find_tensor("token_embd.weight");
  const int64_t layers = file.integer("deepseek2.block_count").value_or(0);
  return (layers == 47 || layers == 48) && embedding != nullptr && embedding->sizes[0] == 154880;
}

Routing load_routing(const gguf::File& file, LayerReader& reader, const Architecture& architecture,
                     int experts) {
  Routing routing{reader.integer("expert_used_count", 1, std::min(experts, max_top_k)),
                  architecture.normalize, architecture.score};
  if (!architecture.routing_in_file) {
    reader.require_neutral("expert_group_count", "routing by groups",
                           [](const gguf::Value& value) { return value.integer().value_or(2) <= 1; });
    return routing;
  }
  const int function = reader.integer("expert_gating_func", 0, 2, 0);
  if (function == 1) routing.score = Score::softmax;
  if (function == 2 || (function == 0 && is_early_glm_flash(file))) routing.score = Score::sigmoid;
  routing.normalize = reader.boolean("expert_weights_norm", architecture.normalize);
  routing.scale = reader.multiplier("expert_weights_scale");
  routing.groups = std::max(reader.integer("expert_group_count", 0, experts, 1), 1);
  if (routing.groups > 1) routing.top_groups = reader.integer("expert_group_used_count", 1, routing.groups);
  routing.bias = reader.floats("exp_probs_b.bias", {experts},
                               architecture.selection_bias ? Need::required : Need::optional);
  return routing;
}

Experts load_experts(LayerReader& reader, int64_t count, int64_t hidden, Need biases) {
  Experts experts;
  experts.down = reader.packed("ffn_down_exps.weight", {count, hidden, any});
  experts.down_bias = reader.floats("ffn_down_exps.bias", {count, hidden}, biases);
  const int64_t ffn = experts.ffn_size();
  GateUp& pair = experts.gate_up;
  if (reader.has("ffn_gate_up_exps.weight")) {
    const Tensor merged = reader.packed("ffn_gate_up_exps.weight", {count, 2 * ffn, hidden});
    pair.gate = merged.slice(1, 0, ffn);
    pair.up = merged.slice(1, ffn, ffn);
    if (const Tensor bias = reader.floats("ffn_gate_up_exps.bias", {count, 2 * ffn}, Need::optional)) {
      pair.gate_bias = bias.slice(1, 0, ffn);
      pair.up_bias = bias.slice(1, ffn, ffn);
      return experts;
    }
  } else {
    pair.gate = reader.packed("ffn_gate_exps.weight", {count, ffn, hidden});
    pair.up = reader.packed("ffn_up_exps.weight", {count, ffn, hidden});
  }
  pair.gate_bias = reader.floats("ffn_gate_exps.bias", {count, ffn}, biases);
  pair.up_bias = reader.floats("ffn_up_exps.bias", {count, ffn}, biases);
  return experts;
}

SharedExpert load_shared(LayerReader& reader, Shared kind, int64_t hidden) {
  SharedExpert shared;
  if (kind == Shared::none) return shared;
  const bool declared = kind == Shared::gated || reader.integer("expert_shared_count", 0, INT_MAX, 0) > 0 ||
                        reader.integer("expert_shared_feed_forward_length", 0, INT_MAX, 0) > 0;
  shared.gate =
      reader.packed("ffn_gate_shexp.weight", {any, hidden}, declared ? Need::required : Need::optional);
  if (!shared.gate) return shared;
  shared.up = reader.packed("ffn_up_shexp.weight", {shared.gate.shape[0], hidden});
  shared.down = reader.packed("ffn_down_shexp.weight", {hidden, shared.gate.shape[0]});
  if (kind == Shared::gated)
    shared.router = reader.floats("ffn_gate_inp_shexp.weight", {hidden}, Need::required);
  return shared;
}

// What is left to go wrong lies between keys, such as groups that do not divide the experts.
void check_whole(const gguf::File& file, int layer, const MoeBlock& block) {
  const std::string place = join_text(file.label(), ": layer ", layer);
  Checker checker(place.c_str(), Scrutiny::addresses);
  try {
    block.weights.check(checker);
  } catch (const Error& error) {
    throw Error(Status::bad_file, error.what());
  }
}

}  // namespace

std::string ranges_text(const std::vector<int>& layers) {
  std::string text;
  for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) ++last;
    text += join_text(first == 0 ? "" : ", ", layers[first],
                      last == first ? "" : join_text(" to ", layers[last]));
  }
  return printable(text, 200);
}

std::vector<int> moe_layers(const gguf::File& file) {
  file.check_unchanged();
  const auto [first, end] = layer_range(file);
  std::set<int> layers;
  for (const gguf::TensorInfo& tensor : file.tensors()) {
    const int layer = moe_layer_of(tensor.name);
    if (layer >= first && layer < end) layers.insert(layer);
  }
  return {layers.begin(), layers.end()};
}

MoeBlock load_moe_block(const gguf::File& file, std::optional<int> layer) {
  file.check_unchanged();
  const int chosen = choose_layer(file, layer);
  LayerReader reader(file, architecture_of(file).name, chosen);
  refuse_weight_variants(file);
  return read_moe_block(file, reader, chosen);
}

MoeBlock read_moe_block(const gguf::File& file, LayerReader& reader, int layer) {
  const Architecture& architecture = architecture_of(file);
  const int hidden = reader.integer("embedding_length", 1, INT_MAX);
  const int experts = reader.integer("expert_count", 1, max_experts);
  const Need biases = architecture.biases ? Need::required : Need::optional;

  MoeBlock block;
  block.weights.router = reader.router({experts, hidden});
  block.weights.router_bias = reader.floats("ffn_gate_inp.bias", {experts}, biases);
  block.weights.routing = load_routing(file, reader, architecture, experts);
  block.weights.experts = load_experts(reader, experts, hidden, biases);
  block.weights.experts.gate_up.activation.kind = architecture.activation;
  block.weights.shared = load_shared(reader, architecture.shared, hidden);
  block.norm_weight = reader.floats(join_text(architecture.norm, ".weight"), {hidden}, Need::required);
  block.eps = reader.number("attention.layer_norm_rms_epsilon");
  block.residual_scale = reader.multiplier("residual_scale");
  for (const char* prefix : {"ffn_", "exp_probs_", architecture.norm}) reader.refuse_unread(prefix);
  check_whole(file, layer, block);
  return block;
}

}  // namespace gatefuse::model
