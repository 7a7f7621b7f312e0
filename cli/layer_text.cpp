#include "layer_text.h"

#include <algorithm>

#include "text.h"

namespace gatefuse::cli {
namespace {

std::string routing_text(const MoeWeights& weights) {
  const Routing& routing = weights.routing;
  std::string text = routing.score == Score::softmax ? "softmax" : "sigmoid";
  if (weights.router_bias) text += ", biased logits";
  if (routing.bias) text += ", biased choice";
  if (routing.groups > 1) text += join_text(", ", routing.top_groups, " of ", routing.groups, " groups");
  text += routing.normalize ? ", normalized" : ", not normalized";
  if (routing.scale != 1) text += join_text(", times ", routing.scale);
  return text;
}

const char* activation_name(ActivationKind kind) {
  constexpr std::array names{"SwiGLU", "SiTU", "clamped SwiGLU", "GeGLU", "GLU"};
  return names.at(static_cast<size_t>(kind));
}

}  // namespace

void print_layers(std::span<const MoeWeights> layers) {
  const auto types = [&](auto tensor_of) {
    std::vector<std::string> names;
    for (const MoeWeights& layer : layers) {
      const std::string name = to_text(tensor_of(layer).type);
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
    return joined(names, " or ");
  };
  const MoeWeights& first = layers.front();
  const Experts& experts = first.experts;
  print_field("experts", join_text(first.routing.top_k, " of ", experts.count(), " a token, hidden ",
                                   experts.hidden_size(), ", ffn ", experts.ffn_size(), ", ",
                                   activation_name(experts.gate_up.activation.kind),
                                   experts.down_bias || experts.gate_up.gate_bias ? ", with biases" : ""));
  if (first.shared.gate) {
    print_field("shared", join_text("one expert of ffn ", first.shared.gate.shape[0],
                                    first.shared.router ? ", with a sigmoid gate" : ""));
  }
  print_field("types", join_text("gate ", types([](auto& layer) { return layer.experts.gate_up.gate; }),
                                 ", up ", types([](auto& layer) { return layer.experts.gate_up.up; }),
                                 ", down ", types([](auto& layer) { return layer.experts.down; }),
                                 ", router ", types([](auto& layer) { return layer.router; })));
  print_field("routing", routing_text(first));
}

std::string formats_text(std::span<const MoeWeights> layers) {
  std::vector<std::string> names;
  for (const MoeWeights& layer : layers) {
    const Experts& experts = layer.experts;
    for (const Type type : {experts.gate_up.gate.type, experts.gate_up.up.type, experts.down.type}) {
      if (std::ranges::find(names, to_text(type)) == names.end()) names.push_back(to_text(type));
    }
  }
  return joined(names, "+");
}

}  // namespace gatefuse::cli
