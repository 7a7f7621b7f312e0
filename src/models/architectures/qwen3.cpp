// Qwen3, dense.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope, .head_norms = true}));
    model.add(blocks::feed_forward(layer));
  }
}

}  // namespace

extern const Architecture qwen3{"qwen3", compose};

}  // namespace gatefuse::models
