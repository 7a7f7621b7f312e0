// Small kernels for steps of a few tokens, which do most of their work while the kernel before them runs.
#pragma once

#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

// Routes among few experts, from the tile router's parts. That must be the launch before it.
struct FewRoutingArguments {
  NormedInput input;
  RoutingArguments routing;
  View shared_router;  // optional
  View shared_logit;
};
void launch_few_routing(Launcher& launcher, const FewRoutingArguments& arguments, int tokens);

// A few rows of floats, beside a larger projection of the same input. That must be launched before them.
bool suits_float_rows(const Arithmetic& arithmetic, const NormedInput& input, const Banks& banks,
                      int64_t tokens);
void launch_float_rows(Launcher& launcher, const NormedInput& input, const Banks& banks, const Tensor& out);

}  // namespace gatefuse::cuda
