// The options that say where and how operators run.
#pragma once

#include "command.h"
#include "device/device.h"

namespace gatefuse::cli {

struct DeviceChoice {
  std::string name = "auto";
  int64_t threads = 0;

  void declare(std::vector<Option>& options);  // --device and --threads
  std::unique_ptr<Device> open(const std::string& kernel_set = {}) const;
};

struct ArithmeticChoice {
  std::string precision = "fast";
  bool batch_invariant = false;

  void declare(std::vector<Option>& options);  // --precision and --batch-invariant
  Arithmetic arithmetic() const;
  std::string text() const;
};

// "cpu: AMD EPYC, 2 threads"
std::string device_text(const DeviceInfo& device);

}  // namespace gatefuse::cli
