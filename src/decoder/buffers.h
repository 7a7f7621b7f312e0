// The device memory of a decoder, apart from its weights and its workspace.
#pragma once

#include <functional>

#include "decoder/model.h"

namespace gatefuse::decoder {

struct Capacity {
  int context = 0;  // the tokens of one sequence
  int sequences = 0;
  int chunk_tokens = 0;  // in one pass through the layers
  bool fused = false;    // the layers take all fused forms, which leave fewer values in memory

  // Of one pass through the output layer.
  int logit_rows() const { return std::min(std::clamp(sequences, 64, 256), chunk_tokens); }
};

// What a layer remembers, with one entry a sequence on the first axis: the keys and the values, or the
// convolution's inputs and the delta rule's state.
using LayerState = std::array<Tensor, 2>;

struct Buffers {
  using Allocate = std::function<void*(size_t bytes)>;
  Buffers(const Model& model, const Capacity& capacity, const Allocate& allocate);

  std::vector<LayerState> states;
  Tensor indices;  // i32, laid out by StepShape
  Tensor x;
  Tensor normed;
  // Each layer cuts these two to its own widths.
  Tensor panel;
  Tensor mixed;
  Tensor logits;

  Tensor counters;         // i32 zeros, for GatedDelta::Fusion
  Tensor angles;           // [context, 2, pairs]
  Tensor embedding_scale;  // [1]
  Tensor residual_scale;   // [H]
};

// Fills the last four.
void upload_constants(const Buffers& buffers, const Model& model, Device& device);

}  // namespace gatefuse::decoder
