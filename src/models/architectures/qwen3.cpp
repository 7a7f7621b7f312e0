// Qwen3, dense. On text Qwen3-VL is the same, since the sections of its rotation all have one position.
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
extern const Architecture qwen3vl{"qwen3vl", compose};

}  // namespace gatefuse::models
