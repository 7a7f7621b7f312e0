// Each operator takes its workspace from the context, and then runs unless the context is planning.
#pragma once

#include <cmath>

#include "backends/cpu/context.h"

namespace gatefuse::cpu {

// row_operators.cpp
void execute(Context& context, const Dequantize& operation);
void execute(Context& context, const GatherRows& operation);
void execute(Context& context, const Combine& operation);

// transformer_rows.cpp
void execute(Context& context, const ResidualNorm& operation);
void execute(Context& context, const QkNormRope& operation);
void execute(Context& context, const GatedActivation& operation);
void execute(Context& context, const Hadamard& operation);
void execute(Context& context, const SplitQkv& operation);
void execute(Context& context, const KvAppend& operation);

// attention.cpp
void execute(Context& context, const Attention& operation);
void execute(Context& context, const CachedAttention& operation);
void execute(Context& context, const LatentAttention& operation);

// select_blocks.cpp, sparse_attention.cpp and stream_norm.cpp
void execute(Context& context, const SelectBlocks& operation);
void execute(Context& context, const SparseAttention& operation);
void execute(Context& context, const StreamNorm& operation);

// recurrence.cpp
void execute(Context& context, const CausalConv& operation);
void execute(Context& context, const GatedDelta& operation);

// sample.cpp
void execute(Context& context, const Sample& operation);
void execute(Context& context, const AcceptDrafts& operation);

// route.cpp
void execute(Context& context, const Route& operation);

// matmul_operators.cpp
void execute(Context& context, const Linear& operation);
void execute(Context& context, const ExpertMatmul& operation);
void execute(Context& context, const ExpertGateUp& operation);

// transposed_matmul.cpp
void execute(Context& context, const TransposedMatmul& operation);

// moe_operators.cpp
void execute(Context& context, const MoeExperts& operation);
void execute(Context& context, const MoeLayer& operation);

inline double logistic(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace gatefuse::cpu
