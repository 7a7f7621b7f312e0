// Gemma 3, on text. Five of six layers see only a window, and each part of a layer has a norm after it too.
#include <cmath>

#include "models/architecture.h"
#include "models/variants.h"

namespace gatefuse::models {
namespace {

// The 27B model scales its scores by its hidden size per head. No key says so, and its layers tell it apart.
std::optional<float> score_scale(Composer& model) {
  if (model.layers().size() != 62) return {};
  const int64_t size =
      model.layers().front().hidden_size / model.keys().integer("attention.head_count", 1, INT16_MAX);
  return 1 / std::sqrt(static_cast<float>(std::max<int64_t>(size, 1)));
}

void compose(Composer& model) {
  const blocks::Rope global_rope = model.rope();
  const blocks::Rope local_rope = model.rope({.of_windows = true});
  const int window = model.keys().integer("attention.sliding_window", 0, INT32_MAX, 0);
  model.embedding_scale = std::sqrt(static_cast<float>(model.layers().front().hidden_size));
  for (blocks::Layer& layer : model.layers()) {
    const bool is_local = window != 0 && blocks::is_windowed(model.keys(), layer.index, 6);
    model.add(blocks::attention(layer, {.rope = is_local ? local_rope : global_rope,
                                        .window = is_local ? window : 0,
                                        .head_norms = true,
                                        .scale = score_scale(model),
                                        .norm_after = "post_attention_norm"}));
    model.add(
        blocks::feed_forward(layer, {.activation = ActivationKind::geglu, .norm_after = "post_ffw_norm"}));
  }
}

}  // namespace

extern const Architecture gemma3{.name = "gemma3",
                                 .compose = compose,
                                 .refuse_variants = refuse_other_windowed_heads,
                                 .caps_logits = true};

}  // namespace gatefuse::models
