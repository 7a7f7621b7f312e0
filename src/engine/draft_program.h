// What the device does after a step's draws: it accepts drafts, shows the step's tokens to a head or a draft
// model, and drafts for the next step. None of that waits for the host, which meanwhile reads the draws and
// queues that step.
#pragma once

#include "engine/buffers.h"

namespace gatefuse::engine {

// Stages of one shape run the same operations.
struct DraftShape {
  StepShape step;
  int depth = 0;
  int shortlist = 0;
  bool draws_all = false;  // each token is followed by its own draw
  bool counts = false;     // draws for penalties, which in a round cannot be done before they are accepted

  auto operator<=>(const DraftShape&) const = default;
};

class DraftProgram {
 public:
  // Packs the stage's arguments after the step's own. The model and the buffers must outlive it.
  DraftProgram(const models::Model& model, const Buffers& buffers, const Step& step, const StepShape& shape,
               Packer& packer);

  bool is_empty() const;
  const DraftShape& shape() const { return shape_; }
  // For a head, in a step with prompts: the token after each. The caller copies in those that the step draws.
  const Tensor& followers() const { return followers_; }
  Tensor drafts() const;  // i32 [depth, sequences]
  Tensor logits(int depth) const;

  void emit(blocks::Pass pass) const;  // it takes the step's pass, with a program of its own

 private:
  Tensor emit_step(blocks::Pass pass, const Tensor& final_rows, const AcceptDrafts& accept) const;
  blocks::Indices chain_indices(const blocks::Indices& step, const Tensor& chosen, int depth) const;

  const models::Model* model_;
  const Buffers* buffers_;
  DraftShape shape_;
  Tensor followers_;
  Tensor table_;     // for each token: the state after it, and then its position plus 0, 1 and so on
  Tensor counting_;  // 0, 1 and so on, for each sequence
  Tensor chain_states_;
  Sample sample_;
};

}  // namespace gatefuse::engine
