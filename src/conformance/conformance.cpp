#include "conformance/conformance.h"

#include <atomic>
#include <chrono>
#include <future>
#include <mutex>

#include "backends/devices.h"
#include "base/cpu_allowance.h"
#include "conformance/trial.h"

namespace gatefuse::conformance {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// FNV-1a: a case keeps its data on every system, and whatever else is in the list.
uint64_t seed_of(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325ULL;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 0x100000001B3ULL;
  return hash;
}

Cases selected_cases(const Options& options) {
  Cases cases;
  for (const auto add : case_lists) add(cases);
  std::erase_if(cases, [&](const Case& one) {
    return (options.small && !one.small) || ("/" + one.name).find(options.filter) == std::string::npos ||
           (!options.excluded.empty() && one.name.find(options.excluded) != std::string::npos);
  });
  return cases;
}

class Run {
 public:
  Run(const DeviceOpener& open, const Options& options)
      : open_(open), options_(options), cases_(selected_cases(options)) {
    devices_.push_back(open({options.threads, options.kernel_set}));
    report_.device = devices_.front()->info();
    if (cases_.empty())
      fail(Status::invalid_argument, "filter: no case has '", options.filter, "' in its name");
    for (const std::string& kernel_set : report_.device.kernel_sets) {
      if (!options.kernel_set.empty() || kernel_set == report_.device.kernel_set) continue;
      devices_.push_back(open({options.threads, kernel_set}));
    }
    report_.results.resize(cases_.size() * devices_.size());
  }

  Report finish() {
    const auto start = Clock::now();
    constexpr int most_jobs = 32;  // more only use more memory
    const int jobs = options_.jobs > 0 ? options_.jobs : std::min(cpu_allowance(), most_jobs);
    work(false, jobs);
    work(true, 1);
    report_.seconds = seconds_since(start);
    return std::move(report_);
  }

 private:
  void work(bool alone, int jobs) {
    std::atomic<size_t> next = 0;
    const auto worker = [&] {
      std::vector<Handle> streams(devices_.size());
      for (size_t index = next++; index < cases_.size(); index = next++) {
        // On a GPU, one thread's allocation can spoil another's recording.
        if ((cases_[index].alone || cases_[index].property == Property::replay) == alone)
          run_case(index, streams);
      }
    };
    std::vector<std::future<void>> others;
    for (int job = 1; job < jobs; ++job) others.push_back(std::async(std::launch::async, worker));
    worker();
    for (std::future<void>& other : others) other.get();
  }

  void run_case(size_t index, std::vector<Handle>& streams) {
    const Case& one = cases_[index];
    std::unique_ptr<Problem> problem;
    for (size_t set = 0; set < devices_.size(); ++set) {
      const auto start = Clock::now();
      Device& device = *devices_[set];
      Result& result = report_.results[index * devices_.size() + set];
      result.name = one.name;
      result.kernel_set = device.info().kernel_set;
      try {
        if (!problem) problem = build(one);
        if (!streams[set]) streams[set] = device.create_stream();
        run_trial(*problem, one.property, {device, streams[set].get()}, open_, result);
      } catch (const std::exception& error) {
        result.passed = false;
        result.detail = error.what();
      }
      result.seconds = seconds_since(start);
      const std::lock_guard lock(progress_mutex_);
      if (options_.progress) options_.progress(result, ++done_, report_.results.size());
    }
  }

  static std::unique_ptr<Problem> build(const Case& one) {
    auto problem = std::make_unique<Problem>(seed_of(one.name));
    one.build(*problem);
    return problem;
  }

  const DeviceOpener& open_;
  const Options& options_;
  Cases cases_;
  std::vector<std::unique_ptr<Device>> devices_;  // one a kernel set
  Report report_;
  std::mutex progress_mutex_;
  size_t done_ = 0;
};

}  // namespace

Report run(const DeviceOpener& open, const Options& options) { return Run(open, options).finish(); }

Report run(std::string_view device, const Options& options) {
  return run([device](const DeviceOptions& chosen) { return open_device(device, chosen); }, options);
}

std::vector<std::string> case_names(const Options& options) {
  std::vector<std::string> names;
  for (const Case& one : selected_cases(options)) names.push_back(one.name);
  return names;
}

}  // namespace gatefuse::conformance
