// DeepSeek-V2-Lite and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after the first dense
// layers.
#include <cmath>

#include "models/architecture.h"

namespace gatefuse::models {
namespace {

// The first GLM-4.7-Flash files are deepseek2 with no gating function. Their sizes tell them apart.
bool is_early_glm_flash(const gguf::File& file) {
  const gguf::TensorInfo* embedding = file.find_tensor("token_embd.weight");
  const int64_t layers = file.integer("deepseek2.block_count").value_or(0);
  return (layers == 47 || layers == 48) && embedding != nullptr && embedding->sizes[0] == 154880;
}

constexpr blocks::ExpertStyle experts{.normalize = false,
                                      .routing_in_file = true,
                                      .implies_sigmoid = is_early_glm_flash,
                                      .shared = blocks::Shared::optional};

// The large DeepSeek-V2 ranks a group by its best score, and Routing by its two best.
void refuse_other_groups(const weights::Reader& keys) {
  constexpr int sigmoid = 2;
  if (keys.integer("expert_gating_func", 0, sigmoid, 0) == sigmoid) return;
  const int groups = keys.integer("expert_group_count", 0, INT32_MAX, 1);
  keys.require_neutral("expert_group_used_count", "DeepSeek-V2's routing by groups",
                       [&](const gguf::Value& value) { return groups <= 1 || value.integer() == groups; });
}

void compose(Composer& model) {
  const weights::Reader& keys = model.keys();
  refuse_other_groups(keys);
  // With this key, YaRN's correction goes to the whole score, and not only to its rotated part.
  const double multiplier = keys.number("rope.scaling.yarn_log_multiplier", 0);
  const blocks::RopeKeys stretch = blocks::read_rope_keys(keys);
  const double correction = stretch.yarn ? 1 + multiplier * std::log(std::max(stretch.factor, 1.0)) : 1;
  const blocks::LatentStyle style{
      model.rope(
          {.interleaved = true, .magnifies = multiplier == 0, .head_size = blocks::latent_head_size(keys)}),
      static_cast<float>(correction * correction)};
  const int dense_layers = keys.integer("leading_dense_block_count", 0, INT32_MAX, 0);
  for (blocks::Layer& layer : model.layers()) {
    model.add(blocks::latent_attention(layer, style));
    model.add(layer.index < dense_layers ? blocks::feed_forward(layer) : blocks::experts(layer, experts));
  }
}

void refuse_variants(const weights::Reader& keys) {
  const auto is_zero = [](const gguf::Value& value) { return value.number() == 0; };
  keys.require_neutral("attention.temperature_scale", "queries that grow with their position", is_zero);
  keys.require_neutral("attention.scale", "another scale of latent attention", is_zero);
  keys.require_neutral("rope.scaling.attn_factor", "another scale of latent attention",
                       [&](const gguf::Value& value) { return is_zero(value) || value.number() == 1; });
}

}  // namespace

extern const Architecture deepseek2{"deepseek2", compose, experts, refuse_variants};

}  // namespace gatefuse::models
