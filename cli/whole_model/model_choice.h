// The options that all benchmarks of a whole model have: which model, and where it runs.
#pragma once

#include "device_choice.h"
#include "engine/options.h"
#include "gguf/file.h"

namespace gatefuse::cli {

struct ModelChoice {
  std::optional<std::string> path;
  std::string shape;
  int64_t layers = 0;
  std::optional<std::string> saved_path;
  DeviceChoice device;
  std::vector<std::string> kernel_sets{""};
  ArithmeticChoice arithmetic;
  std::string cpu_experts = "auto";
  std::optional<std::string> gpu_memory;
  std::string kv_type = "f16";
  std::string draft = "none";  // as in engine::Options
  double seconds = 1;
  bool json = false;

  // A benchmark's own go in the middle of the list.
  std::vector<Option> options_with(const std::vector<Option>& own);
  std::vector<std::unique_ptr<Device>> open_devices() const;  // one for each kernel set
  std::shared_ptr<const gguf::File> open() const;
  engine::Options engine_options() const;
};

}  // namespace gatefuse::cli
