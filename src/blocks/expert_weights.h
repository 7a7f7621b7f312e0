// Reads the weights and the routing rule of an MoE layer.
#pragma once

#include "weights/moe_block.h"
#include "weights/reader.h"

namespace gatefuse::blocks {

enum class Shared {
  none,
  optional,  // with weight 1, if the file has its tensors
  gated,     // always there, with a sigmoid gate
};

// What an architecture fixes about its MoE layers. The rest comes from a file's keys and tensors.
struct ExpertStyle {
  const char* norm = "ffn_norm";  // the tensor before the MoE layer; null in a bare layer
  Score score = Score::softmax;
  bool normalize = true;
  bool routing_in_file = false;  // keys may replace the two above, and add groups and a scale
  // Optional: whether a file that names no score is known to need the logistic function.
  bool (*implies_sigmoid)(const gguf::File& file) = nullptr;
  bool selection_bias = false;  // whether exp_probs_b must be there
  bool biases = false;          // whether those of the router and the experts must be there
  Shared shared = Shared::none;
  ActivationKind activation = ActivationKind::swiglu;
};

// Checked host views into the file.
weights::MoeBlock read_experts(weights::Reader& reader, int layer, const ExpertStyle& style);

}  // namespace gatefuse::blocks
