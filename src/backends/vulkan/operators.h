// Each function describes the launches of one operator, and returns the name of its main kernel.
#pragma once

#include "backends/vulkan/launcher.h"
#include "ops/operation.h"

namespace gatefuse::vulkan {

const char* queue(Launcher& launcher, const Dequantize& call);
const char* queue(Launcher& launcher, const GatherRows& call);
const char* queue(Launcher& launcher, const Linear& call);
const char* queue(Launcher& launcher, const Route& call);
const char* queue(Launcher& launcher, const ExpertMatmul& call);
const char* queue(Launcher& launcher, const ExpertGateUp& call);
const char* queue(Launcher& launcher, const Combine& call);
const char* queue(Launcher& launcher, const MoeExperts& call);
const char* queue(Launcher& launcher, const MoeLayer& call);
const char* queue(Launcher& launcher, const ResidualNorm& call);
const char* queue(Launcher& launcher, const QkNormRope& call);
const char* queue(Launcher& launcher, const GatedActivation& call);  // also takes [T, k, N]
const char* queue(Launcher& launcher, const Hadamard& call);
const char* queue(Launcher& launcher, const SplitQkv& call);
const char* queue(Launcher& launcher, const KvAppend& call);
const char* queue(Launcher& launcher, const Attention& call);
const char* queue(Launcher& launcher, const CachedAttention& call);
const char* queue(Launcher& launcher, const LatentAttention& call);
const char* queue(Launcher& launcher, const CausalConv& call);
const char* queue(Launcher& launcher, const GatedDelta& call);
const char* queue(Launcher& launcher, const Sample& call);
const char* queue(Launcher& launcher, const AcceptDrafts& call);
const char* queue(Launcher& launcher, const StreamNorm& call);
const char* queue(Launcher& launcher, const SelectBlocks& call);
const char* queue(Launcher& launcher, const SparseAttention& call);
const char* queue(Launcher& launcher, const TransposedMatmul& call);

}  // namespace gatefuse::vulkan
