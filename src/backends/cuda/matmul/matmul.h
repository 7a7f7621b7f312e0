// Chooses the shape of a matmul kernel's launch, and queues it.
#pragma once

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

// One bank, or a gate bank and an up bank of the same format. A dense matrix [N, K] counts as one expert.
struct Banks {
  Tensor first;
  Tensor first_bias;  // optional
  Tensor up;          // optional; makes the matmul gated
  Tensor up_bias;     // optional
  Activation activation;
};

Order order_of(Type format);
int most_tile_tokens(const Gpu& gpu);

// These fill in the weights, the epilogue and the launch's shape. The caller gives the other arguments.
void launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TokenArguments arguments);
void launch_tile_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TileArguments arguments);

}  // namespace gatefuse::cuda
