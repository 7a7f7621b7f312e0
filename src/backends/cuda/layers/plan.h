// Finds the operations that one launch of the layers kernel can take the place of.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/launcher.h"
#include "backends/cuda/layers/stages.h"

namespace gatefuse::cuda::layers {

struct Plan {
  size_t operations = 0;
  std::vector<Stage> stages;
  std::vector<const char*> names;  // of the stages, for timing
  Arguments arguments{};           // without its two addresses
  Opening opening{};               // without the mail's
  int shared_bytes = 0;
};

// For the checked operations at the start of the list, if they are at least two whole layers of a model at
// one token. Of their results it writes only the residual stream and the states, so it needs a `settled`
// MoeLayer among them, which only a model has: a model reads no other value of a layer again.
std::optional<Plan> plan_layers(const Gpu& gpu, std::span<const Operation> operations);

}  // namespace gatefuse::cuda::layers
