// Llama, Mistral, SmolLM and Mixtral. The files' Q and K rows are permuted for interleaved rotation.
#include "models/architectures/llama.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{};

void compose(Composer& model) { compose_as_llama(model, experts); }

}  // namespace

void compose_as_llama(Composer& model, const blocks::ExpertStyle& style) {
  const blocks::Rope rope = model.rope({.interleaved = true});
  for (blocks::Layer& layer : model.layers()) {
    const bool has_experts = layer.reader.integer("expert_count", 0, max_experts, 0) != 0;
    model.add(blocks::attention(layer, {.rope = rope}));
    model.add(has_experts ? blocks::experts(layer, style) : blocks::feed_forward(layer));
  }
}

extern const Architecture llama{"llama", compose, experts};

}  // namespace gatefuse::models
