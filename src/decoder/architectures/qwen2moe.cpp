// Qwen1.5-MoE and Qwen2-MoE.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_qwen2moe(const gguf::File& file) {
  return read_layers(file, {}, [](LayerBuilder& layer) {
    layer.attention();
    layer.experts();
  });
}

}  // namespace gatefuse::decoder
