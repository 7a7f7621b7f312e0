// Qwen1.5, Qwen2 and Qwen2.5, dense. The projections have the biases that the file gives them.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope}));
    model.add(blocks::feed_forward(layer));
  }
}

}  // namespace

extern const Architecture qwen2{"qwen2", compose};

}  // namespace gatefuse::models
