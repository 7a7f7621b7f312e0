// Gemma 4, on text. Most layers see only a window, with heads and a rotation of their own. In the small
// models each layer embeds the tokens again, and the last ones read the caches of earlier ones.
#include "models/architectures/gemma4.h"

#include <cmath>

namespace gatefuse::models {
namespace {

constexpr const char* sharing_key = "attention.shared_kv_layers";

// What the layers with a window have in common, or those without.
struct Kind {
  blocks::Rope rope;
  int window = 0;
  std::optional<blocks::KvCache> last_cache;
};

blocks::BlockPointer attention(blocks::Layer& layer, Kind& kind, bool has_own_cache) {
  if (has_own_cache) kind.last_cache = blocks::kv_cache(layer, kind.window);
  if (!kind.last_cache)
    layer.reader.refuse_key(sharing_key,
                            join_text(": it leaves layer ", layer.index, " no cache of its kind to read"));
  return blocks::attention(layer, {.rope = kind.rope,
                                   .window = kind.window,
                                   .head_norms = true,
                                   .value_norm = true,
                                   .keys_as_values = true,
                                   .scale = 1,
                                   .norm_after = "post_attention_norm",
                                   .cache = kind.last_cache});
}

void compose(Composer& model) {
  const weights::Reader& keys = model.keys();
  const auto layers = static_cast<int>(model.layers().size());
  const int own_caches = layers - keys.integer(sharing_key, 0, layers - 1, 0);
  Kind global{model.rope()};
  Kind local{model.rope({.of_windows = true}), keys.integer("attention.sliding_window", 1, INT32_MAX)};
  model.embedding_scale = std::sqrt(static_cast<float>(model.layers().front().hidden_size));
  const int embedded = keys.integer("embedding_length_per_layer_input", 0, INT16_MAX, 0);
  if (embedded != 0) model.embed_for_each_layer(embedded);

  const blocks::FeedForwardStyle style{
      .activation = ActivationKind::geglu, .norm_after = "post_ffw_norm", .ends_layer = embedded == 0};
  for (blocks::Layer& layer : model.layers()) {
    model.add(attention(layer, blocks::is_windowed(keys, layer.index, 6) ? local : global,
                        layer.index < own_caches));
    model.add(layer.reader.has("ffn_gate_inp.weight") ? blocks::feed_forward_beside_experts(layer, style)
                                                      : blocks::feed_forward(layer, style));
    if (embedded != 0) model.add(blocks::layer_embedding(layer, embedded));
  }
}

// The keys and values that the model's last layer of this kind has written.
std::optional<blocks::KvCache> last_cache(const state::Layout& layout, bool has_window) {
  for (size_t end = layout.parts.size(); end >= 2; end -= 2) {
    if ((layout.pools[layout.parts[end - 1].pool].window != 0) == has_window)
      return {{{end - 2}, {end - 1}, -1}};
  }
  return {};
}

}  // namespace

void compose_gemma4_assistant(Composer& model, const Model& target) {
  const weights::Reader& keys = model.keys();
  // Its token is not in the cache, and yet counts toward the window. The pages of no wider one are kept.
  const int window = std::min(
      keys.integer("attention.sliding_window", 2, INT32_MAX),
      weights::Reader(*target.file, target.architecture).integer("attention.sliding_window", 2, INT32_MAX));
  Kind global{model.rope(), 0, last_cache(target.state, false)};
  Kind local{model.rope({.of_windows = true}), window - 1, last_cache(target.state, true)};
  model.start_with(blocks::narrowing_join(model.whole(), target.embedding));
  for (blocks::Layer& layer : model.layers()) {
    model.add(attention(layer, blocks::is_windowed(keys, layer.index, 6) ? local : global, false));
    model.add(blocks::feed_forward(
        layer, {.activation = ActivationKind::geglu, .norm_after = "post_ffw_norm", .ends_layer = true}));
  }
}

extern const Architecture gemma4{.name = "gemma4", .compose = compose, .caps_logits = true};

}  // namespace gatefuse::models
