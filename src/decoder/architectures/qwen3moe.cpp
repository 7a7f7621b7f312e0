// Qwen3 with experts.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_qwen3moe(const gguf::File& file) {
  return read_layers(file, {}, [](LayerBuilder& layer) {
    layer.attention({.head_norms = true});
    layer.experts();
  });
}

}  // namespace gatefuse::decoder
