// What a GGUF architecture fixes about its MoE layers. The rest comes from a file's keys and tensors.
#pragma once

#include "gguf/file.h"
#include "ops/activation.h"
#include "ops/route.h"

namespace gatefuse::model {

enum class Shared {
  none,
  optional,  // with weight 1, if the file has its tensors
  gated,     // always there, with a sigmoid gate
};

struct Architecture {
  const char* name;
  const char* norm = "ffn_norm";  // the tensor before the MoE layer
  Score score = Score::softmax;
  bool normalize = true;
  bool routing_in_file = false;  // keys may replace the two above, and add groups and a scale
  bool selection_bias = false;   // whether exp_probs_b must be there
  bool biases = false;           // whether those of the router and the experts must be there
  Shared shared = Shared::none;
  ActivationKind activation = ActivationKind::swiglu;
};

std::span<const Architecture> architectures();
// Throws Status::unsupported, with the list, if the file's is not among them.
const Architecture& architecture_of(const gguf::File& file);

}  // namespace gatefuse::model
