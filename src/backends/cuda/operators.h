// Queues each operator's kernels, and returns the name of the way that it took.
#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

const char* queue(Launcher& launcher, const Dequantize& operation);
const char* queue(Launcher& launcher, const GatherRows& operation);
const char* queue(Launcher& launcher, const Linear& operation);
const char* queue(Launcher& launcher, const Route& operation);
const char* queue(Launcher& launcher, const ExpertMatmul& operation);
const char* queue(Launcher& launcher, const ExpertGateUp& operation);
const char* queue(Launcher& launcher, const Combine& operation);
const char* queue(Launcher& launcher, const MoeExperts& operation);
const char* queue(Launcher& launcher, const MoeLayer& operation);

}  // namespace gatefuse::cuda
