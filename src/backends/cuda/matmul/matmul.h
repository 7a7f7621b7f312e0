// Chooses the shape of a matmul kernel's launch, and queues it.
#pragma once

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/matmul/stream/arguments.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

// Of the tile kernel that serves these banks. It depends on their addresses.
int most_tile_tokens(const Gpu& gpu, const Banks& banks);

// By its shape and type alone.
bool suits_stream(const Gpu& gpu, const Tensor& bank);
// Whether the stream kernel can take the tile kernel's place, and would be faster. It depends on addresses.
bool uses_stream(const Gpu& gpu, const Banks& banks, const NormedInput& input, int64_t slots);

// These fill in the weights, the epilogue and the launch's shape. The caller gives the other arguments.
void launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TokenArguments arguments);
void launch_tile_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TileArguments arguments);
void launch_stream_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, int64_t slots,
                          StreamArguments arguments);

}  // namespace gatefuse::cuda
