#include "model_facts.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "models/moe_layers.h"
#include "models/registry.h"
#include "models/variants.h"

namespace gatefuse::python {
namespace {

namespace nb = nanobind;

// By the names of transformers' rope_parameters, where attention_factor is the magnitude.
nb::dict rope_facts(const weights::Reader& reader) {
  const blocks::RopeKeys keys = blocks::read_rope_keys(reader);
  nb::dict found;
  found["rope_type"] = keys.yarn ? "yarn" : keys.factor != 1 ? "linear" : "default";
  found["rope_theta"] = keys.base;
  found["attention_factor"] = keys.magnitude;
  if (keys.yarn || keys.factor != 1) found["factor"] = keys.factor;
  if (!keys.yarn) return found;
  found["original_max_position_embeddings"] = keys.yarn->original_context;
  found["beta_fast"] = keys.yarn->beta_fast;
  found["beta_slow"] = keys.yarn->beta_slow;
  found["truncate"] = keys.yarn->whole_ramp;
  return found;
}

void add_attention(nb::dict& facts, const blocks::Layer& layer) {
  const weights::Reader& keys = layer.reader;
  const int size =
      keys.find("attention.kv_lora_rank") != nullptr ? blocks::latent_head_size(keys) : keys.head_size();
  const int heads = keys.integer("attention.head_count", 1, INT16_MAX);
  const int kv_heads = keys.integer("attention.head_count_kv", 1, heads, heads);
  layer.require_groups("attention.head_count_kv", kv_heads, heads);
  facts["heads"] = heads;
  facts["kv_heads"] = kv_heads;
  facts["head_size"] = size;
  facts["value_size"] = keys.integer("attention.value_length", 1, INT_MAX, size);
  facts["rotated_size"] = keys.integer("rope.dimension_count", 1, INT_MAX, size);
  facts["attention_scale"] = keys.multiplier("attention.scale", 1 / std::sqrt(static_cast<float>(size)));
  facts["rope"] = rope_facts(keys);
}

void add_feed_forward(nb::dict& facts, blocks::Layer& layer) {
  const gguf::File& file = layer.reader.file();
  const bool has_experts = !models::moe_layers(file).empty();
  const Tensor dense = layer.reader.packed("ffn_down.weight", {layer.hidden_size, Checker::any},
                                           has_experts ? weights::Need::optional : weights::Need::required);
  const int64_t dense_size = dense ? dense.columns() : 0;
  facts["dense_size"] = dense_size;
  if (!has_experts || !models::architecture_of(file, models::Use::whole).experts) {
    facts["ffn_size"] = dense_size;
    facts["routing"] = nb::none();
    return;
  }
  const MoeWeights weights = models::load_moe_block(file).weights;
  nb::dict routing;
  routing["experts"] = weights.experts.count();
  routing["top_k"] = weights.routing.top_k;
  routing["normalize"] = weights.routing.normalize;
  routing["sigmoid"] = weights.routing.score == Score::sigmoid;
  routing["shared_size"] = weights.shared.down ? weights.shared.down.columns() : 0;
  facts["ffn_size"] = weights.experts.ffn_size();
  facts["routing"] = routing;
}

}  // namespace

nb::dict model_facts(const gguf::File& file) {
  models::refuse_model_variants(file);
  models::refuse_folded_weights(file);
  models::Composer composer(file);
  blocks::Layer& first = composer.layers().front();
  weights::Reader whole = composer.keys();
  nb::dict facts;
  facts["layers"] = composer.layers().size();
  facts["hidden_size"] = first.hidden_size;
  facts["vocabulary"] = whole.packed("token_embd.weight", {Checker::any, first.hidden_size}).shape[0];
  facts["trained_context"] = whole.integer("context_length", 1, INT_MAX);
  facts["tied_head"] = !whole.has("output.weight");
  facts["eps"] = first.eps;
  facts["embedding_scale"] = whole.multiplier("embedding_scale");
  facts["residual_scale"] = first.residual_scale;
  facts["logit_scale"] = whole.multiplier("logit_scale");
  const auto attends = std::ranges::find_if(composer.layers(), [](const blocks::Layer& layer) {
    return layer.reader.integer("attention.head_count_kv", 0, INT_MAX, 1) != 0;
  });
  add_attention(facts, attends != composer.layers().end() ? *attends : first);
  add_feed_forward(facts, first);
  return facts;
}

nb::list architecture_names() {
  nb::list names;
  for (const models::Architecture* architecture : models::architectures(models::Use::whole))
    names.append(architecture->name);
  return names;
}

}  // namespace gatefuse::python
