// Reads the layers that architectures are made of. Every error names the key or the tensor.
#pragma once

#include <functional>

#include "decoder/rotation.h"

namespace gatefuse::decoder {

struct AttentionStyle {
  bool head_norms = false;
  bool sinks = false;
  bool gated = false;
  int64_t window = 0;
};

// An architecture calls one of the two mixers, and one of the two feed-forward layers.
class LayerBuilder {
 public:
  LayerBuilder(const gguf::File& file, const Model& model, int number);

  void attention(AttentionStyle style = {});
  void gated_delta();
  void experts();
  void dense(const std::string& norm = "ffn_norm");
  Layer finish();

  const int index;
  model::LayerReader reader;

 private:
  Projection projection(const std::string& name, int64_t rows, int64_t columns);

  const gguf::File& file_;
  const Model& model_;
  int64_t hidden_;
  Layer layer_;
};

// The embedding, the rotation, every layer and the output.
Model read_layers(const gguf::File& file, RotationStyle rotation,
                  const std::function<void(LayerBuilder&)>& build);

}  // namespace gatefuse::decoder
