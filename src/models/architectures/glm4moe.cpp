// GLM-4.5 and its kin, of which only the MoE layers run.
#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr blocks::ExpertStyle experts{.norm = "post_attention_norm",
                                      .score = Score::sigmoid,
                                      .normalize = false,
                                      .routing_in_file = true,
                                      .selection_bias = true,
                                      .shared = blocks::Shared::optional};

}  // namespace

extern const Architecture glm4moe{.name = "glm4moe", .experts = experts};

}  // namespace gatefuse::models
