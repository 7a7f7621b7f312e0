// Judges the output of a MoE layer or block against the reference.
#pragma once

#include "backends/reference/operators.h"
#include "conformance/verdict.h"

namespace gatefuse::conformance {

// All views are in host memory: `x` is the input as it was before the call, and `out` what the device gave,
// for the same tokens (any subset of the batch will do). `chosen_ids` and `chosen_weights` are judged if they
// are given. Either expert is accepted at a near tie. A block's error is relative to its update, out - x.
Verdict judge_layer(const MoeLayer& call);

// The same in two steps, so that one run of the reference serves several results.
class LayerJudge {
 public:
  // Reads the inputs. The weights must outlive the judge.
  explicit LayerJudge(const MoeLayer& call);

  Verdict judge(const Tensor& out, const Tensor& chosen_ids = {}, const Tensor& chosen_weights = {}) const;

 private:
  MoeLayer call_;
  reference::RoutedTokens tokens_;
  reference::Matrix expected_;
};

}  // namespace gatefuse::conformance
