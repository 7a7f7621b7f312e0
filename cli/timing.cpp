#include "timing.h"

#include <algorithm>
#include <thread>

#include "progress.h"

namespace gatefuse::cli {
namespace {

// Caches, page tables and clocks settle, and a peer that captures a graph on its second call does so.
double warm_up(const TimedRun& run) {
  double seconds = run();
  for (int again = 0; again < 2 && seconds < 0.5; ++again) seconds = run();
  return seconds;
}

}  // namespace

std::vector<Timing> time_so_often(std::span<const TimedRun> contenders, size_t runs) {
  std::vector<Timing> timings;
  for (const TimedRun& run : contenders) {
    run();
    std::vector<double> times(runs);
    std::ranges::generate(times, run);
    timings.push_back({median(times), std::ranges::min(times), runs});
  }
  return timings;
}

std::vector<Timing> time_in_turns(std::span<const TimedRun> contenders, double seconds,
                                  std::string_view activity) {
  show_progress(activity);
  std::vector<double> first_times;
  for (const TimedRun& run : contenders) first_times.push_back(warm_up(run));
  const size_t rounds = std::ranges::max(first_times) < 0.5 ? 7 : 3;
  const double turn = seconds / static_cast<double>(rounds);

  std::vector<std::vector<double>> times(contenders.size());
  for (size_t round = 0; round < rounds; ++round) {
    show_progress(activity, round, rounds);
    for (size_t index = 0; index < contenders.size(); ++index) {
      if (contenders.size() > 1) {
        // The last contender's threads may still be spinning, and this one's are asleep.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        if (first_times[index] < 0.1) contenders[index]();
      }
      const Stopwatch watch;
      do {
        times[index].push_back(contenders[index]());
      } while (watch.seconds() < turn);
    }
  }
  std::vector<Timing> timings;
  timings.reserve(times.size());
  for (const auto& runs : times) timings.push_back({median(runs), std::ranges::min(runs), runs.size()});
  return timings;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace gatefuse::cli
