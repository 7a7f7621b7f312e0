#include "device_choice.h"

#include "backends/devices.h"
#include "text.h"

namespace gatefuse::cli {

void DeviceChoice::declare(std::vector<Option>& options) {
  options.push_back({"--device", "DEVICE",
                     "cpu, cuda[:N], vulkan[:N] or reference; a whole model takes several GPUs with commas "
                     "(default: the best one)",
                     &name});
  options.push_back({"--threads", "N", "CPU threads (default: all that are allowed)", &threads, 0, 1024});
}

std::unique_ptr<Device> DeviceChoice::open(const std::string& kernel_set) const {
  return open_device(name, {static_cast<int>(threads), kernel_set});
}

void ArithmeticChoice::declare(std::vector<Option>& options) {
  options.push_back({.name = "--precision",
                     .value = "P",
                     .help = "fast (default) may round activations to 8 bits; exact keeps 11",
                     .target = &precision,
                     .choices = {"fast", "exact"}});
  options.push_back({"--batch-invariant", "", "Give a token the same bits in any batch", &batch_invariant});
}

Arithmetic ArithmeticChoice::arithmetic() const {
  return {precision == "exact" ? Precision::exact : Precision::fast, batch_invariant};
}

std::string ArithmeticChoice::text() const {
  return precision + (batch_invariant ? " precision, batch-invariant" : " precision");
}

std::string device_text(const DeviceInfo& device) {
  const bool threaded = device.host_memory && device.threads > 0;
  return join_text(device.name, ": ", device.description,
                   threaded ? ", " + count_text(device.threads, "thread") : "",
                   device.passed_over.empty() ? "" : "; ", device.passed_over);
}

}  // namespace gatefuse::cli
