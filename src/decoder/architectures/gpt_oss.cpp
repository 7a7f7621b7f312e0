// gpt-oss, in which every other layer sees only a window, from the first on.
#include "decoder/architectures.h"

namespace gatefuse::decoder {

Model read_gpt_oss(const gguf::File& file) {
  return read_layers(file, {.whole_ramp = false}, [](LayerBuilder& layer) {
    const int window = layer.reader.integer("attention.sliding_window", 1, INT32_MAX);
    layer.attention({.sinks = true, .window = layer.index % 2 == 0 ? window : 0});
    layer.experts();
  });
}

}  // namespace gatefuse::decoder
