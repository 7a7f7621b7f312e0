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
const char* queue(Launcher& launcher, const ResidualNorm& operation);
const char* queue(Launcher& launcher, const QkNormRope& operation);
const char* queue(Launcher& launcher, const GatedActivation& operation);
const char* queue(Launcher& launcher, const Hadamard& operation);
const char* queue(Launcher& launcher, const SplitQkv& operation);
const char* queue(Launcher& launcher, const KvAppend& operation);
const char* queue(Launcher& launcher, const Attention& operation);
const char* queue(Launcher& launcher, const CachedAttention& operation);
const char* queue(Launcher& launcher, const LatentAttention& operation);
const char* queue(Launcher& launcher, const CausalConv& operation);
const char* queue(Launcher& launcher, const GatedDelta& operation);
const char* queue(Launcher& launcher, const Sample& operation);
const char* queue(Launcher& launcher, const AcceptDrafts& operation);
const char* queue(Launcher& launcher, const StreamNorm& operation);
const char* queue(Launcher& launcher, const SelectBlocks& operation);
const char* queue(Launcher& launcher, const SparseAttention& operation);
const char* queue(Launcher& launcher, const TransposedMatmul& operation);

}  // namespace gatefuse::cuda
