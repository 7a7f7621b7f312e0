// Chooses the shape of a matmul kernel's launch, and queues it.
#pragma once

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/banks.h"

namespace gatefuse::cuda {

// Of the tile kernel that serves these banks. It depends on their addresses.
int most_tile_tokens(const Gpu& gpu, const Banks& banks);

// These fill in the weights, the epilogue and the launch's shape. The caller gives the other arguments.
void launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TokenArguments arguments);
void launch_tile_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TileArguments arguments);

}  // namespace gatefuse::cuda
