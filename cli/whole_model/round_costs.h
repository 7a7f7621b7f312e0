// What the benchmarks of drafts share: their options, and runs of rounds on the ids of the walk.
#pragma once

#include "timing.h"
#include "whole_model/model_choice.h"
#include "whole_model/rounds.h"

namespace gatefuse::cli {

struct RoundChoice : ModelChoice {
  int64_t prompt_tokens = 16;
  int64_t rounds = 32;
  std::vector<int64_t> drafts{3};
  std::vector<int64_t> shortlists{4, 1};

  std::vector<Option> options();  // the model's too
  int context() const;
  engine::Prepared prepare(const models::Model& model, const Device& opened) const;
};

// The runs give the seconds of one round.
class RoundRuns {
 public:
  RoundRuns(const RoundChoice& choice, int64_t vocabulary);

  double plain_steps(Rounds& engine) const;
  // Each keeps all its drafts but the last, about as a good head's do.
  double rounds(Rounds& engine, int drafts, int depth) const;

  // Three rounds that keep none, some and all of their drafts, and then a chain. Gives the text that the
  // chain follows.
  std::span<const int32_t> mixed_rounds(OwnRounds& engine, int depth) const;

 private:
  const RoundChoice& choice_;
  std::vector<int32_t> ids_;
};

// The largest relative difference between the logits of the last chain and these, which are as many rows.
double chain_difference(OwnRounds& engine, std::span<const std::vector<float>> expected);

}  // namespace gatefuse::cli
