// gpt-oss, in which every other layer sees only a window, from the first on.
#include <utility>

#include "models/architecture.h"
#include "models/variants.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{
    .norm = "post_attention_norm", .biases = true, .activation = ActivationKind::swiglu_clamped};

void compose(Composer& model) {
  const blocks::Rope rope = model.rope({.whole_ramp = false});
  for (blocks::Layer& layer : model.layers()) {
    const int window = layer.reader.integer("attention.sliding_window", 1, INT32_MAX);
    model.add(
        blocks::attention(layer, {.rope = rope, .window = layer.index % 2 == 0 ? window : 0, .sinks = true}));
    model.add(blocks::experts(layer, experts));
  }
}

void refuse_variants(const weights::Reader& keys) {
  keys.require_neutral("attention.sliding_window_pattern", "another pattern of windows",
                       [&](const gguf::Value& pattern) {
                         for (int layer = 0; std::cmp_less(layer, pattern.size()); ++layer) {
                           if (blocks::is_windowed(keys, layer, 2) != (layer % 2 == 0)) return false;
                         }
                         return pattern.size() != 0 || pattern.number() == 2;
                       });
  keys.require_neutral(
      "rope.freq_base_swa", "other heads in the layers with a window",
      [&](const gguf::Value& base) { return base.number() == keys.multiplier("rope.freq_base", 10000); });
  refuse_other_windowed_heads(keys);
}

}  // namespace

extern const Architecture gpt_oss{"gpt-oss", compose, experts, refuse_variants};

}  // namespace gatefuse::models
