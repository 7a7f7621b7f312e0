// Granite MoE. Its four multipliers are keys that every architecture may have.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.shared = blocks::Shared::optional};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope({.interleaved = true});
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::attention(layer, {.rope = rope}));
    model.add(blocks::experts(layer, experts));
  }
}

}  // namespace

extern const Architecture granitemoe{"granitemoe", compose, experts};

}  // namespace gatefuse::models
