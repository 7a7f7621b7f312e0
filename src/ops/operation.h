// The list of operators. Each is a struct of arguments with a `name`, a `check` and its `fields`.
#pragma once

#include <variant>

#include "ops/accept_drafts.h"
#include "ops/attention.h"
#include "ops/cached_attention.h"
#include "ops/causal_conv.h"
#include "ops/combine.h"
#include "ops/dequantize.h"
#include "ops/expert_gate_up.h"
#include "ops/expert_matmul.h"
#include "ops/gated_activation.h"
#include "ops/gated_delta.h"
#include "ops/gather_rows.h"
#include "ops/hadamard.h"
#include "ops/kv_append.h"
#include "ops/latent_attention.h"
#include "ops/linear.h"
#include "ops/moe_experts.h"
#include "ops/moe_layer.h"
#include "ops/qk_norm_rope.h"
#include "ops/residual_norm.h"
#include "ops/route.h"
#include "ops/sample.h"
#include "ops/sparse_attention.h"
#include "ops/split_qkv.h"
#include "ops/stream_norm.h"
#include "ops/transposed_matmul.h"

namespace gatefuse {

using Operation =
    std::variant<Dequantize, GatherRows, Linear, Route, ExpertMatmul, ExpertGateUp, Combine, MoeExperts,
                 MoeLayer, ResidualNorm, QkNormRope, GatedActivation, SplitQkv, KvAppend, Attention,
                 CachedAttention, LatentAttention, CausalConv, GatedDelta, Sample, Hadamard, StreamNorm,
                 SelectBlocks, SparseAttention, TransposedMatmul, AcceptDrafts>;

inline const char* operation_name(const Operation& operation) {
  return std::visit([](const auto& arguments) { return arguments.name; }, operation);
}

}  // namespace gatefuse
