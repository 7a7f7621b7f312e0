#include "models/moe_layers.h"

#include <algorithm>
#include <charconv>
#include <climits>

#include "base/text.h"
#include "models/registry.h"
#include "models/variants.h"

namespace gatefuse::models {
namespace {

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
  const weights::Reader keys(file, file.text("general.architecture").value_or(""));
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

weights::MoeBlock load_moe_block(const gguf::File& file, std::optional<int> layer) {
  file.check_unchanged();
  const int chosen = choose_layer(file, layer);
  const Architecture& architecture = architecture_of(file, Use::experts);
  weights::Reader reader(file, architecture.name, chosen);
  refuse_weight_variants(file);
  refuse_folded_weights(file);
  return blocks::read_experts(reader, chosen, architecture.experts.value());
}

}  // namespace gatefuse::models
