// OLMoE, which normalizes its queries and its keys over all their heads.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.normalize = false};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope, .whole_norms = true}));
    model.add(blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture olmoe{"olmoe", compose, experts};

}  // namespace gatefuse::models
