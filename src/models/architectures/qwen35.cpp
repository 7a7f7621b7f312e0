// Qwen3.5, dense or with experts. On text, the sections of its rotation all have the same position.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr const char* feed_forward_norm = "post_attention_norm";
constexpr blocks::ExpertStyle experts{.norm = feed_forward_norm, .shared = blocks::Shared::gated};

blocks::BlockPointer mixer(blocks::Layer& layer, blocks::Rope rope) {
  if (blocks::has_delta_rule(layer)) return blocks::delta_rule(layer);
  return blocks::attention(layer, {.rope = rope, .head_norms = true, .gated = true});
}

void compose_dense(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(mixer(layer, rope));
    model.add(blocks::feed_forward(layer, {.norm = feed_forward_norm}));
  }
}

void compose_with_experts(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(mixer(layer, rope));
    model.add(blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture qwen35{"qwen35", compose_dense};
extern const Architecture qwen35moe{"qwen35moe", compose_with_experts, experts};

}  // namespace gatefuse::models
