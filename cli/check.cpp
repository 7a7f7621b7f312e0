// gatefuse check
#include <map>

#include "conformance/conformance.h"
#include "device_choice.h"
#include "progress.h"
#include "subcommands.h"
#include "text.h"

namespace gatefuse::cli {
namespace {

struct Settings {
  DeviceChoice device;
  conformance::Options cases;
  int64_t jobs = 0;
  bool verbose = false;
};

std::string accuracy_text(const conformance::Verdict& verdict) {
  if (verdict.bound == 0) return verdict.passed ? "exact" : "not exact";
  return join_text(error_text(verdict.error), " of ", error_text(verdict.bound));
}

void print_result(const conformance::Result& result) {
  print_line(join_text(result.passed ? "ok     " : "FAILED ", result.name, " [", result.kernel_set, ": ",
                       result.kernel, "] ", result.passed ? accuracy_text(result) : result.detail, ", ",
                       duration_text(result.seconds)));
}

void print_summary(const conformance::Report& report) {
  struct Group {
    int64_t cases = 0;
    int64_t failures = 0;
    conformance::Verdict worst;
  };
  std::map<std::pair<std::string, std::string>, Group> groups;
  for (const conformance::Result& result : report.results) {
    Group& group = groups[{result.kernel_set, result.name.substr(0, result.name.find('/'))}];
    ++group.cases;
    group.failures += result.passed ? 0 : 1;
    if (result.passed) group.worst.merge(result);
  }
  Table table("llrrl");
  table.add({"kernels", "operator", "cases", "failed", "passing error nearest its bound"});
  for (const auto& [key, group] : groups) {
    table.add({key.first, key.second, to_text(group.cases), to_text(group.failures),
               group.failures < group.cases ? accuracy_text(group.worst) : "-"});
  }
  table.print();
}

int check(const Settings& settings) {
  conformance::Options options = settings.cases;
  options.threads = static_cast<int>(settings.device.threads);
  options.jobs = static_cast<int>(settings.jobs);
  // These cases put two rows 4 GiB apart in one allocation.
  const bool has_large_allocations = settings.device.open()->info().largest_allocation >= size_t{5} << 30;
  if (!has_large_allocations) options.excluded = "-4GiB/";
  options.progress = [&](const conformance::Result& result, size_t done, size_t total) {
    if (settings.verbose || !result.passed) print_result(result);
    show_progress(result.name, done, total);
  };
  const conformance::Report report = conformance::run(settings.device.name, options);
  const size_t failures = report.failures();
  if (settings.verbose || failures != 0) print_line();
  print_line(device_text(report.device));
  print_line();
  print_summary(report);
  print_line();
  if (!has_large_allocations)
    print_line("Views of over 4 GiB were left out, as the driver allows no such allocation.");
  print_line(join_text(report.results.size() - failures, " passed, ", failures, " failed, in ",
                       duration_text(report.seconds)));
  if (failures == 0) return succeeded;
  print_error(join_text(failures, " of ", count_text(std::ssize(report.results), "case"), " failed"));
  return failed;
}

}  // namespace

Command check_command() {
  const auto settings = std::make_shared<Settings>();
  std::vector<Option> options;
  settings->device.declare(options);
  options.insert(
      options.end(),
      {{"--kernels", "NAME", "Only this kernel set (default: all)", &settings->cases.kernel_set},
       {"--filter", "TEXT", "Only the cases whose name contains this", &settings->cases.filter},
       {"--small", "", "A subset that still reaches every kernel, for slow tools", &settings->cases.small},
       {"--jobs", "N", "Cases that run at once (default: one a core)", &settings->jobs, 0, 1024},
       {"--verbose", "", "Print every case", &settings->verbose}});
  return {"check", "Check every kernel of a device against the reference", options,
          [settings] { return check(*settings); }};
}

}  // namespace gatefuse::cli
