// Qwen3 with experts.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope, .head_norms = true}));
    model.add(blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture qwen3moe{"qwen3moe", compose, experts};
extern const Architecture qwen3vlmoe{"qwen3vlmoe", compose, experts};  // on text

}  // namespace gatefuse::models
