// Describes a bank [E, N, K] of weights to Hopper's copy engine.
#pragma once

#include "backends/cuda/matmul/hopper/arguments.h"

namespace gatefuse::cuda {

// Whether the copy engine can cut the bank into Boxes. That depends on its address.
bool has_boxes(const Tensor& bank);
// The number of packed rows whose bytes are a multiple of 16.
int period_of(const Tensor& bank);
// The caller says how they are paced and cached.
Boxes boxes_of(const Tensor& bank, int panels, int group_bits = 0);
CUtensorMap map_of(const Tensor& bank, const Boxes& boxes);

}  // namespace gatefuse::cuda
