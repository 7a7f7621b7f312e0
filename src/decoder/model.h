// A language model as views of its weights, on the host or on a device.
#pragma once

#include <variant>

#include "gguf/file.h"
#include "model/moe_block.h"

namespace gatefuse::decoder {

// Its inputs give the panel [Q | K | V].
struct AttentionMixer {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t size = 0;
  Tensor q_norm;  // both or neither
  Tensor k_norm;
  Tensor sinks;
  int64_t window = 0;
  std::optional<float> scale;
  bool gated = false;  // in Q, each head is followed by the logits of its output's gate
};

// Its inputs give the panel [Q | K | V | gate | decay | strength].
struct DeltaMixer {
  int64_t key_heads = 0;
  int64_t heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  Tensor convolution;
  Tensor decay_bias;
  Tensor decay_scale;
  Tensor norm;

  int64_t channels() const { return 2 * key_heads * key_size + heads * value_size; }
};

// x += residual_scale output(mixer(inputs(rms(x) norm))), and then the block.
struct Layer {
  Tensor norm;
  std::vector<Projection> inputs;  // their results lie side by side
  std::variant<AttentionMixer, DeltaMixer> mixer;
  Projection output;
  model::MoeBlock block;  // a dense feed-forward layer is a block of one expert

  int64_t panel_width() const {
    int64_t width = 0;
    for (const Projection& input : inputs) width += input.weight.shape[0];
    return width;
  }
};

struct Rotation {
  std::vector<double> frequencies;  // radians a position, of each pair
  double magnitude = 1;
  bool interleaved = false;
};

struct Model {
  std::string architecture;
  uint64_t fingerprint = 0;          // tells the states of different models apart
  const gguf::File* file = nullptr;  // what the host views point into
  int trained_context = 0;
  Tensor embedding;
  std::vector<Layer> layers;
  Tensor output_norm;
  Tensor output;
  Rotation rotation;
  float eps = 0;
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;

  int64_t hidden_size() const { return embedding.columns(); }
  int64_t vocabulary() const { return embedding.shape[0]; }
};

}  // namespace gatefuse::decoder
