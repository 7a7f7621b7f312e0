// DeepSeek, Kimi and GLM-4.7-Flash, of which only the MoE layers run.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

// The first GLM-4.7-Flash files are deepseek2 with no gating function. Their sizes tell them apart.
bool is_early_glm_flash(const gguf::File& file) {
  const gguf::TensorInfo* embedding = file.find_tensor("token_embd.weight");
  const int64_t layers = file.integer("deepseek2.block_count").value_or(0);
  return (layers == 47 || layers == 48) && embedding != nullptr && embedding->sizes[0] == 154880;
}

constexpr blocks::ExpertStyle experts{.normalize = false,
                                      .routing_in_file = true,
                                      .implies_sigmoid = is_early_glm_flash,
                                      .shared = blocks::Shared::optional};

}  // namespace

extern const Architecture deepseek2{.name = "deepseek2", .experts = experts};

}  // namespace gatefuse::models
