// The strip kernel takes the stream kernel's place for routed experts in Q4_K, Q5_K and Q6_K on Hopper.
// Memory bounds those, and there it comes closer to an H100's bandwidth.
#pragma once

#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

// Of a matmul that streams.
bool suits_strip(const Gpu& gpu, const Tensor& bank);

// `prepared` is optional, and takes the place of x.
void launch_strip_matmul(Launcher& launcher, const StreamMatmul& matmul, const Activations& prepared);

}  // namespace gatefuse::cuda
