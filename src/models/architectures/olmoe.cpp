// OLMoE, of which only the MoE layers run.
#include "models/architecture.h"

namespace gatefuse::models {

extern const Architecture olmoe{.name = "olmoe", .experts = blocks::ExpertStyle{.normalize = false}};

}  // namespace gatefuse::models
