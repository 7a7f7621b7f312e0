#include "models/registry.h"

#include "base/text.h"
#include "models/variants.h"

// Each is defined by a file in architectures/.
#define GATEFUSE_ARCHITECTURES                                                                          \
  deepseek2, gemma3, gemma4, glm4moe, gpt_oss, granite, granitemoe, lfm2, lfm2moe, llama, olmoe, qwen2, \
      qwen2moe, qwen3, qwen35, qwen35moe, qwen3moe, qwen3next, qwen3vl, qwen3vlmoe, qwen4exp

namespace gatefuse::models {

extern const Architecture GATEFUSE_ARCHITECTURES;

std::vector<const Architecture*> architectures(Use use) {
  std::vector<const Architecture*> serving;
  for (const Architecture& one :
       std::initializer_list<std::reference_wrapper<const Architecture>>{GATEFUSE_ARCHITECTURES}) {
    if (use == Use::whole ? one.compose != nullptr : one.experts.has_value()) serving.push_back(&one);
  }
  return serving;
}

const Architecture& architecture_of(const gguf::File& file, Use use) {
  const auto name = file.text("general.architecture");
  if (!name) fail(Status::bad_file, file.label(), ": the key 'general.architecture' is missing");
  std::string known;
  for (const Architecture* architecture : architectures(use)) {
    if (architecture->name == *name) return *architecture;
    known += join_text(known.empty() ? "" : ", ", architecture->name);
  }
  fail(Status::unsupported, file.label(), ": expected one of the architectures ", known, ", got ",
       in_quotes(*name), "; take a model of one of those");
}

void refuse_model_variants(const gguf::File& file) {
  const Architecture& architecture = architecture_of(file, Use::whole);
  const weights::Reader keys(file, architecture.name);
  refuse_weight_variants(file);
  refuse_attention_variants(keys);
  if (!architecture.caps_logits) refuse_soft_cap(keys, "final_logit_softcapping");
  if (architecture.refuse_variants != nullptr) architecture.refuse_variants(keys);
}

Model read_model(const gguf::File& file, std::span<const blocks::Lora> adapter) {
  file.check_unchanged();
  refuse_model_variants(file);
  Composer composer(file, nullptr, Composer::Part::whole, adapter);
  architecture_of(file, Use::whole).compose(composer);
  return composer.finish();
}

}  // namespace gatefuse::models
