// Qwen3, dense.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_qwen3(const gguf::File& file) {
  return read_layers(file, {}, [](LayerBuilder& layer) {
    layer.attention({.head_norms = true});
    layer.dense();
  });
}

}  // namespace gatefuse::decoder
