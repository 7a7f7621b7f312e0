// The rows of the whole-model table, and the options that choose them and the model.
#pragma once

#include "device_choice.h"
#include "gguf/file.h"
#include "timing.h"
#include "whole_model/engine.h"

namespace gatefuse::cli {

// After `depth` tokens that are not timed, every sequence takes `steps` steps of `step_tokens` tokens.
struct Workload {
  int sequences = 1;
  int depth = 0;
  int steps = 1;
  int step_tokens = 1;

  int length() const { return depth + steps * step_tokens; }
  double timed_tokens() const { return static_cast<double>(sequences) * steps * step_tokens; }
  std::string name() const;
};

struct ModelChoice {
  std::optional<std::string> path;
  std::string shape;
  int64_t layers = 0;
  std::optional<std::string> saved_path;
  DeviceChoice device;
  std::vector<std::string> kernel_sets{""};
  ArithmeticChoice arithmetic;
  std::string cpu_experts = "auto";
  int64_t steps = 128;
  std::vector<int64_t> depths{8192};
  std::vector<int64_t> sequences{1, 8, 32};
  std::vector<int64_t> prompts{512, 4096};
  double seconds = 1;
  bool json = false;

  std::vector<Option> options();
  std::vector<std::unique_ptr<Device>> open_devices() const;  // one for each kernel set
  std::shared_ptr<const gguf::File> open() const;
  engine::Options decoder_options() const;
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

// NaN unless both are finite.
double relative_difference(std::span<const float> got, std::span<const float> expected);

}  // namespace gatefuse::cli
