// GLM-4.5 and its kin. The first layers are dense, and only the larger models normalize their heads.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.norm = "post_attention_norm",
                                      .score = Score::sigmoid,
                                      .normalize = false,
                                      .routing_in_file = true,
                                      .selection_bias = true,
                                      .shared = blocks::Shared::optional};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  const int dense_layers = model.keys().integer("leading_dense_block_count", 0, INT32_MAX, 0);
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope, .head_norms = layer.reader.has("attn_q_norm.weight")}));
    model.add(layer.index < dense_layers ? blocks::feed_forward(layer, {.norm = experts.norm})
                                         : blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture glm4moe{"glm4moe", compose, experts};

}  // namespace gatefuse::models
