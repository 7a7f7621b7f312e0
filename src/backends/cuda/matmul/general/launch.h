#pragma once

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/banks.h"

namespace gatefuse::cuda {

// The most tokens in a tile of this kernel.
int general_tile_tokens(const Gpu& gpu, const Banks& banks, int64_t slots);

// The tile kernel of every GPU. It fills in the launch's shape, and the caller gives the other arguments.
void launch_general_matmul(Launcher& launcher, const Banks& banks, TileArguments arguments);

}  // namespace gatefuse::cuda
