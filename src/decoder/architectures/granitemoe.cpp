// Granite MoE. Its four multipliers are keys that every architecture may have.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_granitemoe(const gguf::File& file) {
  return read_layers(file, {.interleaved = true}, [](LayerBuilder& layer) {
    layer.attention();
    layer.experts();
  });
}

}  // namespace gatefuse::decoder
