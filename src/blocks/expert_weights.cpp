#include "blocks/expert_weights.h"

#include <algorithm>
#include <climits>

namespace gatefuse::blocks {

using weights::MoeBlock;
using weights::Need;
using weights::Reader;

namespace {

constexpr int64_t any = Checker::any;

Routing read_routing(Reader& reader, const ExpertStyle& style, int experts) {
  Routing routing{reader.integer("expert_used_count", 1, std::min(experts, max_top_k)), style.normalize,
                  style.score};
  if (!style.routing_in_file) {
    reader.require_neutral("expert_group_count", "routing by groups",
                           [](const gguf::Value& value) { return value.integer().value_or(2) <= 1; });
    return routing;
  }
  const int function = reader.integer("expert_gating_func", 0, 2, 0);
  if (function == 1) routing.score = Score::softmax;
  const bool is_implied =
      function == 0 && style.implies_sigmoid != nullptr && style.implies_sigmoid(reader.file());
  if (function == 2 || is_implied) routing.score = Score::sigmoid;
  routing.normalize = reader.boolean("expert_weights_norm", style.normalize);
  routing.scale = reader.multiplier("expert_weights_scale");
  routing.groups = std::max(reader.integer("expert_group_count", 0, experts, 1), 1);
  if (routing.groups > 1) routing.top_groups = reader.integer("expert_group_used_count", 1, routing.groups);
  routing.bias =
      reader.floats("exp_probs_b.bias", {experts}, style.selection_bias ? Need::required : Need::optional);
  return routing;
}

Experts read_banks(Reader& reader, int64_t count, int64_t hidden, Need biases) {
  Experts experts;
  experts.down = reader.packed("ffn_down_exps.weight", {count, hidden, any});
  experts.down_bias = reader.floats("ffn_down_exps.bias", {count, hidden}, biases);
  experts.down_scale = reader.scales("ffn_down_exps", count);
  const int64_t ffn = experts.ffn_size();
  GateUp& pair = experts.gate_up;
  if (reader.has("ffn_gate_up_exps.weight")) {
    const Tensor merged = reader.packed("ffn_gate_up_exps.weight", {count, 2 * ffn, hidden});
    pair.gate = merged.slice(1, 0, ffn);
    pair.up = merged.slice(1, ffn, ffn);
    pair.gate_scale = pair.up_scale = reader.scales("ffn_gate_up_exps", count);
    if (const Tensor bias = reader.floats("ffn_gate_up_exps.bias", {count, 2 * ffn}, Need::optional)) {
      pair.gate_bias = bias.slice(1, 0, ffn);
      pair.up_bias = bias.slice(1, ffn, ffn);
      return experts;
    }
  } else {
    pair.gate = reader.packed("ffn_gate_exps.weight", {count, ffn, hidden});
    pair.up = reader.packed("ffn_up_exps.weight", {count, ffn, hidden});
    pair.gate_scale = reader.scales("ffn_gate_exps", count);
    pair.up_scale = reader.scales("ffn_up_exps", count);
  }
  pair.gate_bias = reader.floats("ffn_gate_exps.bias", {count, ffn}, biases);
  pair.up_bias = reader.floats("ffn_up_exps.bias", {count, ffn}, biases);
  return experts;
}

SharedExpert read_shared(Reader& reader, Shared kind, int64_t hidden) {
  SharedExpert shared;
  if (kind == Shared::none) return shared;
  const bool declared = kind == Shared::gated || reader.integer("expert_shared_count", 0, INT_MAX, 0) > 0 ||
                        reader.integer("expert_shared_feed_forward_length", 0, INT_MAX, 0) > 0;
  shared.gate =
      reader.packed("ffn_gate_shexp.weight", {any, hidden}, declared ? Need::required : Need::optional);
  if (!shared.gate) return shared;
  shared.up = reader.packed("ffn_up_shexp.weight", {shared.gate.shape[0], hidden});
  shared.down = reader.packed("ffn_down_shexp.weight", {hidden, shared.gate.shape[0]});
  shared.gate_scale = reader.scales("ffn_gate_shexp");
  shared.up_scale = reader.scales("ffn_up_shexp");
  shared.down_scale = reader.scales("ffn_down_shexp");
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

MoeBlock read_experts(Reader& reader, int layer, const ExpertStyle& style) {
  const int hidden = reader.integer("embedding_length", 1, INT_MAX);
  const int experts = reader.integer("expert_count", 1, max_experts);
  const Need biases = style.biases ? Need::required : Need::optional;

  MoeBlock block;
  block.weights.router = reader.router({experts, hidden});
  block.weights.router_bias = reader.floats("ffn_gate_inp.bias", {experts}, biases);
  block.weights.routing = read_routing(reader, style, experts);
  block.weights.experts = read_banks(reader, experts, hidden, biases);
  block.weights.experts.gate_up.activation.kind = style.activation;
  block.weights.shared = read_shared(reader, style.shared, hidden);
  if (style.norm != nullptr) {
    block.norm_weight = reader.floats(join_text(style.norm, ".weight"), {hidden}, Need::required);
    reader.refuse_unread(style.norm);
  }
  block.eps = reader.number("attention.layer_norm_rms_epsilon");
  block.residual_scale = reader.multiplier("residual_scale");
  for (const char* prefix : {"ffn_", "exp_probs_"}) reader.refuse_unread(prefix);
  check_whole(reader.file(), layer, block);
  return block;
}

}  // namespace gatefuse::blocks
