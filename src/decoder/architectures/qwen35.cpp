// Qwen3.5, dense or with experts. On text, the sections of its rotation all have the same position.
#include "decoder/architectures.h"

namespace gatefuse::decoder {
namespace {

void read_mixer(LayerBuilder& layer) {
  if (layer.reader.has("ssm_a") || layer.reader.has("ssm_out.weight")) {
    layer.gated_delta();
  } else {
    layer.attention({.head_norms = true, .gated = true});
  }
}

}  // namespace

Model read_qwen35(const gguf::File& file) {
  return read_layers(file, {}, [](LayerBuilder& layer) {
    read_mixer(layer);
    layer.dense("post_attention_norm");
  });
}

Model read_qwen35moe(const gguf::File& file) {
  return read_layers(file, {}, [](LayerBuilder& layer) {
    read_mixer(layer);
    layer.experts();
  });
}

}  // namespace gatefuse::decoder
