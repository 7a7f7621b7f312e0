// Runs the cases that every back end must pass, on every kernel set of a device.
#pragma once

#include <algorithm>
#include <string_view>

#include "conformance/verdict.h"
#include "device/device.h"

namespace gatefuse::conformance {

// One case on one kernel set. An exception, Status::unsupported included, is a failure.
struct Result : Verdict {
  std::string name;  // starts with the operator's name and a slash
  std::string kernel_set;
  std::string kernel;  // Plan::kernel; several are joined with ", "
  double seconds = 0;
};

struct Options {
  std::string filter;      // only the cases whose name contains this
  bool small = false;      // a subset for slow tools, which still reaches every operator, format and kernel
  std::string kernel_set;  // only this one; empty runs all
  int jobs = 0;            // cases that run at once; 0 is one a core. 1 pins a device fault on its case
  int threads = 0;         // DeviceOptions::threads
  std::string excluded;    // unless it is empty, no case whose name contains this
  // Called for each result as it comes, never from two threads at once.
  std::function<void(const Result& result, size_t done, size_t total)> progress;
};

struct Report {
  DeviceInfo device;
  std::vector<Result> results;  // in the order of the list of cases
  double seconds = 0;

  size_t failures() const {
    return static_cast<size_t>(
        std::count_if(results.begin(), results.end(), [](const Result& result) { return !result.passed; }));
  }
};

using DeviceOpener = std::function<std::unique_ptr<Device>(const DeviceOptions&)>;

// Both throw if the device cannot be opened, or if no case matches the filter.
Report run(std::string_view device, const Options& options = {});
Report run(const DeviceOpener& open, const Options& options = {});

// The names of the cases that these options select.
std::vector<std::string> case_names(const Options& options = {});

}  // namespace gatefuse::conformance
