// LFM2, dense or with experts. Most layers have no key heads, and a gated short convolution in attention's
// place.
#include "models/architecture.h"
#include "models/variants.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.score = Score::sigmoid, .routing_in_file = true};

void compose(Composer& model, int dense_layers) {
  const blocks::Rope rope = model.rope();
  const int window = model.keys().integer("attention.sliding_window", 0, INT32_MAX, 0);
  model.head_norm = "token_embd_norm";  // despite its name
  for (blocks::Layer& layer : model.layers()) {
    model.add(layer.reader.integer("attention.head_count_kv", 0, INT16_MAX) == 0
                  ? blocks::short_convolution(layer)
                  : blocks::attention(layer, {.rope = rope, .window = window, .head_norms = true}));
    model.add(layer.index < dense_layers ? blocks::feed_forward(layer) : blocks::experts(layer, experts));
  }
}

void compose_dense(Composer& model) { compose(model, INT32_MAX); }

void compose_with_experts(Composer& model) {
  compose(model, model.keys().integer("leading_dense_block_count", 0, INT32_MAX, 0));
}

}  // namespace

extern const Architecture lfm2{"lfm2", compose_dense, {}, refuse_other_windowed_heads};
extern const Architecture lfm2moe{"lfm2moe", compose_with_experts, experts, refuse_other_windowed_heads};

}  // namespace gatefuse::models
