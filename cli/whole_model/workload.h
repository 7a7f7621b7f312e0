// The rows of the whole-model table, and the options that choose them.
#pragma once

#include "timing.h"
#include "whole_model/engine.h"
#include "whole_model/model_choice.h"

namespace gatefuse::cli {

// After `depth` tokens that are not timed, every sequence takes `steps` steps of `step_tokens` tokens.
struct Workload {
  int sequences = 1;
  int depth = 0;
  int steps = 1;
  int step_tokens = 1;
  bool walks = true;  // or else a token is unlike those before it

  int length() const { return depth + steps * step_tokens; }
  double timed_tokens() const { return static_cast<double>(sequences) * steps * step_tokens; }
  std::string name() const;
};

struct WorkloadChoice : ModelChoice {
  int64_t steps = 128;
  std::vector<int64_t> depths{8192};
  std::vector<int64_t> sequences{1, 8, 32};
  std::vector<int64_t> prompts{512, 4096};
  std::vector<int64_t> cache_mebibytes{0};
  bool random_ids = false;
  int64_t runs = 0;

  std::vector<Option> options();  // the model's too
  std::vector<engine::Options> options_for_each_cache() const;
  std::vector<Timing> time(std::span<const TimedRun> contenders, const Workload& workload) const;
  // In groups that share one reservation, since many long sequences would not fit.
  std::vector<std::vector<Workload>> workloads() const;
};

// Reserves what a group needs.
void reserve_for(Engine& engine, std::span<const Workload> group);

// One workload on one engine, with the ids of the walk.
class WorkloadRun {
 public:
  WorkloadRun(Engine& engine, Workload workload, int64_t vocabulary);

  double time_once();
  // Of the first sequence's last token.
  const std::vector<float>& logits() const { return logits_; }
  // The same by another way: alone and in one step, or with the last token apart if it was one step.
  std::vector<float> logits_again();

 private:
  Engine& engine_;
  Workload workload_;
  int64_t vocabulary_;
  std::vector<int32_t> prefix_;
  std::vector<int32_t> ids_;  // [steps, sequences, step_tokens]
  bool holds_prefix_ = false;
  std::vector<float> logits_;
};

// Rounding differs between kernels, and can change a near tie between experts. A wrong cache gives about 1.
inline constexpr double largest_difference = 0.1;

// NaN unless both are finite.
double relative_difference(std::span<const float> got, std::span<const float> expected);

}  // namespace gatefuse::cli
