// Qwen3-Next. It has the layers of Qwen3.5, but its files keep the delta rule's heads in transformers' order.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.norm = "post_attention_norm", .shared = blocks::Shared::gated};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::has_delta_rule(layer)
                  ? blocks::delta_rule(layer, {.grouped_heads = true})
                  : blocks::attention(layer, {.rope = rope, .head_norms = true, .gated = true}));
    model.add(blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture qwen3next{"qwen3next", compose, experts};

}  // namespace gatefuse::models
