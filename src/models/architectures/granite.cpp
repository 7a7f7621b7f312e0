// Granite, dense or with experts. Its four multipliers are keys that every architecture may have.
#include "models/architectures/llama.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.shared = blocks::Shared::optional};

void compose(Composer& model) { compose_as_llama(model, experts); }

// For Granite alone, llama.cpp's converter gives this key another meaning.
void refuse_variants(const weights::Reader& keys) {
  keys.require_neutral("rope.scaling.finetuned", "attention without rotation",
                       [](const gguf::Value& value) { return value.boolean().value_or(false); });
}

}  // namespace

extern const Architecture granite{"granite", compose, {}, refuse_variants};
extern const Architecture granitemoe{"granitemoe", compose, experts, refuse_variants};

}  // namespace gatefuse::models
