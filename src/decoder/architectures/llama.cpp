// Llama, Mistral, SmolLM and Mixtral. The files' Q and K rows are permuted for interleaved rotation.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_llama(const gguf::File& file) {
  return read_layers(file, {.interleaved = true}, [](LayerBuilder& layer) {
    layer.attention();
    if (layer.reader.integer("expert_count", 0, max_experts, 0) != 0) {
      layer.experts();
    } else {
      layer.dense();
    }
  });
}

}  // namespace gatefuse::decoder
