// Qwen3.8-Flash-Next, on text. It has the layers of Qwen3.5, but between several residual streams. Its
// attention is sparse, and one layer first embeds the latest n-grams.
#include "blocks/indexer.h"
#include "blocks/ngram_embedding.h"
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.norm = nullptr, .shared = blocks::Shared::gated};

blocks::BlockPointer mixer(blocks::Layer& layer, blocks::Rope rope) {
  if (blocks::has_delta_rule(layer)) return blocks::delta_rule(layer, {.logistic_gate = true});
  return blocks::attention(
      layer, {.rope = rope, .head_norms = true, .gated = true, .key_choice = blocks::indexer(layer, rope)});
}

void compose(Composer& model) {
  const blocks::Rope rope = model.rope();
  const blocks::Streams streams(model.whole());
  model.keep_streams(streams.count(), streams.columns());
  const int first = model.layers().front().index;
  const int end = model.layers().back().index + 1;
  const int ngram_layer = model.is_head() ? -1 : blocks::ngram_layer(model.keys(), end).value_or(-1);
  blocks::Layer& output = model.is_head() ? model.layers().front() : model.whole();
  const std::string merge = model.is_head() ? "nextn.hc_head" : "output_hc";
  const auto first_norm = [&](int index) {
    if (index == end) return streams.read_norm(output, merge + "_norm");
    return streams.read_norm(model.layers()[index - first],
                             index == ngram_layer ? "ple_norm_query" : "hc_attn_norm");
  };

  model.add(
      (model.is_head() ? blocks::normalize_streams : blocks::spread_streams)(streams, first_norm(first)));
  for (blocks::Layer& layer : model.layers()) {
    if (layer.index == ngram_layer)
      model.add(
          blocks::ngram_embedding(model.whole(), layer, streams, streams.read_norm(layer, "hc_attn_norm")));
    const auto mixer_leaves = streams.read_norm(layer, "hc_ffn_norm");
    model.add(blocks::connect_streams(layer, streams, "hc_attn", mixer(layer, rope), mixer_leaves));
    const auto experts_leave = first_norm(layer.index + 1);
    model.add(
        blocks::connect_streams(layer, streams, "hc_ffn", blocks::experts(layer, experts), experts_leave));
  }
  model.add(blocks::merge_streams(output, streams, merge));
}

// Other architectures have further keys in these groups, and each of them changes the computation.
void refuse_unknown_keys(const weights::Reader& keys, const char* group,
                         std::initializer_list<std::string_view> known) {
  const std::string prefix = keys.key(group);
  for (const std::string_view key : keys.file().keys_with(prefix)) {
    if (std::ranges::find(known, key.substr(prefix.size())) == known.end())
      weights::refuse_variant(keys.file(), key, "an unknown variant of the architecture");
  }
}

void refuse_variants(const weights::Reader& keys) {
  refuse_unknown_keys(keys, "hyper_connection.", {"count", "low_rank"});
  refuse_unknown_keys(keys, "attention.indexer.", {"head_count", "key_length", "top_k"});
  refuse_unknown_keys(keys, "ple.",
                      {"layers", "ngram_size", "heads_per_ngram", "conv_kernel", "layer_multipliers",
                       "head_offsets", "head_vocab_sizes", "eos_token_id", "image_token_id"});
  for (const char* name : {"residual_scale", "logit_scale"}) {
    if (keys.multiplier(name) != 1)
      weights::refuse_variant(keys.file(), keys.key(name), "a scale beside several residual streams");
  }
}

}  // namespace

extern const Architecture qwen4exp{
    .name = "qwen4exp", .compose = compose, .refuse_variants = refuse_variants};

}  // namespace gatefuse::models
