// Judges the output of a MoE layer or block against the reference.
#pragma once

#include "conformance/verdict.h"
#include "ops/moe_layer.h"

namespace gatefuse::conformance {

// All views are in host memory: `x` is the input as it was before the call, and `out` what the device gave,
// for the same tokens (any subset of the batch will do). `chosen_ids` and `chosen_weights` are judged if they
// are given. Either expert is accepted at a near tie. A block's error is relative to its update, out - x.
Verdict judge_layer(const MoeLayer& call);

}  // namespace gatefuse::conformance
