// Qwen1.5-MoE and Qwen2-MoE.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.normalize = false, .shared = blocks::Shared::gated};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope}));
    model.add(blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture qwen2moe{"qwen2moe", compose, experts};

}  // namespace gatefuse::models
