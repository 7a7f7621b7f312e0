#include "models/variants.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "base/text.h"
#include "blocks/folding.h"

namespace gatefuse::models {
namespace {

double as_number(const gguf::Value& value) {
  if (const auto flag = value.boolean()) return *flag ? 1 : 0;
  return value.number().value_or(NAN);
}

// Whether the value is an array whose elements all pass, given their places.
template <class Test>
bool all_elements(const gguf::Value& value, const Test& passes) {
  int place = 0;
  return value.type() == gguf::ValueType::array &&
         std::ranges::all_of(value.elements(),
                             [&](const gguf::Value& element) { return passes(place++, as_number(element)); });
}

}  // namespace

void refuse_weight_variants(const gguf::File& file) {
  // With a version, the whole model's reader checks them.
  for (const std::string_view key : file.keys_with("prism.hadamard.")) {
    if (!blocks::is_folded(file) && as_number(*file.find_value(key)) != 0)
      weights::refuse_variant(file, key, "a Hadamard transform without a version");
  }
  if (const auto old = file.tensors_with("blk.0.ffn_down.0."); !old.empty()) {
    fail(Status::unsupported, file.label(),
         ": the file has the old layout with a tensor for each expert, such as ", in_quotes(old.front()),
         "; convert the model again, or download a newer file");
  }
}

void refuse_folded_weights(const gguf::File& file) {
  if (!blocks::is_folded(file)) return;
  fail(Status::unsupported, file.label(),
       ": key 'prism.hadamard.version' asks for a Hadamard transform, which only the engine applies; run the "
       "whole "
       "model, as with gatefuse-llm");
}

void refuse_attention_variants(const weights::Reader& keys) {
  keys.require_neutral("attention.causal", "attention to later tokens",
                       [](const gguf::Value& value) { return as_number(value) == 1; });
  keys.require_neutral("attention.rope_pattern", "layers without rotation", [](const gguf::Value& value) {
    return all_elements(value, [](int /*layer*/, double rotates) { return rotates != 0; });
  });
  // The first three sections all take a text token's position, and the fourth does not.
  keys.require_neutral(
      "rope.dimension_sections", "a fourth section of the rotation", [](const gguf::Value& value) {
        return all_elements(value, [](int section, double pairs) { return section < 3 || pairs == 0; });
      });
  refuse_soft_cap(keys, "attn_logit_softcapping");
}

void refuse_soft_cap(const weights::Reader& keys, const char* name) {
  keys.require_neutral(name, "a soft cap", [](const gguf::Value& value) { return as_number(value) == 0; });
}

void refuse_other_windowed_heads(const weights::Reader& keys) {
  const int size = keys.head_size();
  for (const auto& [name, usual] : std::initializer_list<std::pair<const char*, double>>{
           {"rope.dimension_count_swa", keys.integer("rope.dimension_count", 0, INT_MAX, size)},
           {"attention.key_length_swa", size},
           {"attention.value_length_swa", size}}) {
    keys.require_neutral(name, "other heads in the layers with a window",
                         [usual = usual](const gguf::Value& value) { return as_number(value) == usual; });
  }
}

}  // namespace gatefuse::models
