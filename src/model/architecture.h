// What a GGUF architecture fixes about its MoE layers. The rest comes from a file's keys and tensors.
#pragma once

#include "base/text.h"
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

// The entry with the file's architecture as its name. Throws Status::unsupported, with the list, if there is
// none.
template <class Entry, size_t count>
const Entry& find_architecture(const gguf::File& file, const std::array<Entry, count>& table) {
  const auto name = file.text("general.architecture");
  if (!name) fail(Status::bad_file, file.label(), ": the key 'general.architecture' is missing");
  std::string known;
  for (const Entry& entry : table) {
    if (entry.name == *name) return entry;
    known += join_text(known.empty() ? "" : ", ", entry.name);
  }
  fail(Status::unsupported, file.label(), ": expected one of the architectures ", known, ", got ",
       in_quotes(*name), "; take a model of one of those");
}

std::span<const Architecture> architectures();
const Architecture& architecture_of(const gguf::File& file);

}  // namespace gatefuse::model
