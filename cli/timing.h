// How every benchmark takes its times.
#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

namespace gatefuse::cli {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

struct Timing {
  double median = 0;  // seconds
  double fastest = 0;
  size_t runs = 0;
};

// Does the work once and gives its seconds, without those of any preparation.
using TimedRun = std::function<double()>;

// Warms each up, then lets them take turns so that a drifting machine treats all alike. Each gets about
// `seconds`, and at least three timed runs.
std::vector<Timing> time_in_turns(std::span<const TimedRun> contenders, double seconds,
                                  std::string_view activity);

// One after the other, each after one run that is not timed.
std::vector<Timing> time_so_often(std::span<const TimedRun> contenders, size_t runs);

double median(std::vector<double> values);

}  // namespace gatefuse::cli
