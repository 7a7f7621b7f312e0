// Qwen3.5 with experts. On text, the sections of its rotation all have the same position.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_qwen35moe(const gguf::File& file) {
  return read_layers(file, {}, [](LayerBuilder& layer) {
    if (layer.reader.has("ssm_a") || layer.reader.has("ssm_out.weight")) {
      layer.gated_delta();
    } else {
      layer.attention({.head_norms = true, .gated = true});
    }
    layer.experts();
  });
}

}  // namespace gatefuse::decoder
