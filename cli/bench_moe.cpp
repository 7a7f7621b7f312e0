// gatefuse bench moe: the headline benchmark.
#include "chain/audit.h"
#include "chain/chain_choice.h"
#include "chain/time_limit.h"
#include "json.h"
#include "layer_text.h"
#include "subcommands.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::cli {
namespace {

struct Settings : ChainChoice {
  std::vector<std::string> kernel_sets{""};
};

// One token count on one kernel set. Times are seconds a block.
struct Measurement {
  const DeviceInfo* device = nullptr;
  int64_t tokens = 0;
  const char* kernel = "";
  Timing timing;
  std::vector<StageTime> stages;
  std::optional<TimeLimit> limit;
  double experts_used = 0;
  double busiest_load = 0;
  double bytes = 0;
  conformance::Verdict verdict;
  std::string formats;
  std::string model;
  size_t layers = 0;
};

class Benchmark {
 public:
  explicit Benchmark(const Settings& settings) : settings_(settings) {
    for (const std::string& name : settings.kernel_sets) devices_.push_back(settings.device.open(name));
  }

  void load(std::optional<Type> format) {
    Device& first = *devices_.front();
    const bool is_first = placed_.empty();
    placed_.clear();
    chain_ = settings_.open(first.info(), format);
    if (is_first) {
      if (!settings_.json) settings_.print(chain_, first.info());
      limits_ = measure_limits(first);
      if (!settings_.json && limits_) print_field("limits", limits_text(*limits_));
    }
    placed_ = chain_.place(first);
  }

  std::vector<Measurement> measure(int64_t tokens) {
    const HostTensor input = make_input(tokens, chain_.hidden_size(), settings_.skew);
    std::vector<std::unique_ptr<ChainRun>> runs;
    std::vector<TimedRun> contenders;
    for (const auto& device : devices_) {
      runs.push_back(std::make_unique<ChainRun>(*device, placed_, input, settings_.arithmetic.arithmetic()));
      contenders.emplace_back([this, run = runs.back().get()] { return run->time_once() / placed_.size(); });
    }
    const auto timings =
        time_in_turns(contenders, settings_.seconds, "timing " + count_text(tokens, "token"));
    std::vector<Measurement> results;
    for (size_t index = 0; index < runs.size(); ++index) {
      results.push_back({&devices_[index]->info(), tokens, runs[index]->kernel(), timings[index]});
      examine(*runs[index], results.back());
    }
    return results;
  }

  Json to_json(const Measurement& result) const {
    Json entry;
    entry["tokens"] = result.tokens;
    entry["us_per_block"] = result.timing.median * 1e6;
    entry["fastest_us"] = result.timing.fastest * 1e6;
    entry["runs"] = result.timing.runs;
    entry["limit_us"] = result.limit ? Json(result.limit->seconds() * 1e6) : Json();
    entry["limited_by"] = result.limit ? Json(result.limit->cause()) : Json();
    entry["share_of_limit"] = result.limit ? Json(result.limit->seconds() / result.timing.median) : Json();
    entry["stages_us"] = Json::object();
    for (const StageTime& stage : result.stages) entry["stages_us"][stage.name] = stage.seconds * 1e6;
    entry["experts_used"] = result.experts_used;
    entry["busiest_expert_tokens"] = result.busiest_load;
    entry["bytes_read"] = result.bytes;
    entry["passed"] = result.verdict.passed;
    entry["error"] = result.verdict.error;
    entry["error_bound"] = result.verdict.bound;
    entry["model"] = result.model;
    entry["formats"] = result.formats;
    entry["layers"] = result.layers;
    entry["skew"] = settings_.skew;
    entry["device"] = result.device->name;
    entry["hardware"] = result.device->description;
    entry["threads"] = result.device->threads;
    entry["kernels"] = result.device->kernel_set;
    entry["kernel"] = result.kernel;
    entry["precision"] = settings_.arithmetic.precision;
    entry["batch_invariant"] = settings_.arithmetic.batch_invariant;
    return entry;
  }

 private:
  void examine(ChainRun& run, Measurement& result) const {
    show_progress("timing the stages");
    result.stages = run.stages(settings_.seconds / 4);
    const auto [trace, verdict] = audit(chain_, run, settings_.arithmetic.arithmetic(), settings_.samples);
    chain_.check_file();
    if (limits_) result.limit = time_limit(chain_, trace, *limits_);
    result.experts_used = trace.experts_used();
    result.busiest_load = trace.busiest_load();
    result.bytes = trace.bytes_read(chain_);
    result.verdict = verdict;
    result.formats = formats_text(chain_.weights());
    result.model = chain_.name;
    result.layers = chain_.blocks.size();
  }

  const Settings& settings_;
  std::vector<std::unique_ptr<Device>> devices_;  // one a kernel set; all use the first one's weights
  Chain chain_;
  std::optional<Limits> limits_;
  std::vector<weights::PlacedBlock> placed_;
};

void print_results(const std::vector<Measurement>& results) {
  Table times("lrlrrrlrrrl");
  times.add({"formats", "tokens", "kernels", "µs a block", "limit", "share", "bound by", "experts", "busiest",
             "error", "check"});
  Table stages("lrll");
  stages.add({"formats", "tokens", "kernel", "stages, µs a block"});
  for (const Measurement& result : results) {
    const std::optional<TimeLimit>& limit = result.limit;
    times.add({result.formats, to_text(result.tokens), result.device->kernel_set,
               number_text(result.timing.median * 1e6), limit ? number_text(limit->seconds() * 1e6) : "-",
               limit ? share_text(limit->seconds() / result.timing.median) : "-",
               limit ? limit->cause() : "-", number_text(result.experts_used),
               number_text(result.busiest_load), error_text(result.verdict.error),
               result.verdict.passed ? "ok" : "FAILED"});
    std::vector<std::string> parts;
    parts.reserve(result.stages.size());
    for (const StageTime& stage : result.stages)
      parts.push_back(stage.name + " " + number_text(stage.seconds * 1e6));
    stages.add({result.formats, to_text(result.tokens), result.kernel, joined(parts, " | ")});
  }
  print_line();
  times.print();
  print_line();
  stages.print();
}

int bench_moe(const Settings& settings) {
  const auto formats = settings.formats();
  Benchmark benchmark(settings);
  std::vector<Measurement> results;
  const auto print = [&] {
    if (!settings.json) return print_results(results);
    Json list = Json::array();
    for (const Measurement& result : results) list.push_back(benchmark.to_json(result));
    print_json(list);
  };
  try {
    for (const std::optional<Type> format : formats) {
      benchmark.load(format);
      for (const int64_t tokens : settings.tokens) {
        for (Measurement& result : benchmark.measure(tokens)) results.push_back(std::move(result));
      }
    }
  } catch (const std::exception&) {
    // A batch that is too large must not cost the results before it.
    if (!results.empty()) print();
    throw;
  }
  print();
  int exit_code = succeeded;
  for (const Measurement& result : results) {
    if (result.verdict.passed) continue;
    print_error(join_text("wrong output at ", count_text(result.tokens, "token"), " of ", result.formats,
                          " on ", result.device->kernel_set, ": ", result.verdict.detail));
    exit_code = failed;
  }
  return exit_code;
}

}  // namespace

Command bench_moe_command() {
  const auto settings = std::make_shared<Settings>();
  std::vector<Option> options = settings->options();
  options.push_back({"--kernels", "NAME,...", "Kernel sets to time side by side (see `gatefuse devices`)",
                     &settings->kernel_sets});
  return {"moe", "Time a chain of MoE blocks, and check its output", options,
          [settings] { return bench_moe(*settings); }};
}

}  // namespace gatefuse::cli
