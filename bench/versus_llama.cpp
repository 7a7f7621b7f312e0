// The whole-model benchmark on gatefuse and on an installed llama.cpp, with the same file and token ids.
#include <utility>

#include "json.h"
#include "llama_engine.h"
#include "models/registry.h"
#include "text.h"
#include "whole_model/workload_limit.h"

namespace gatefuse::bench {
namespace {

using namespace cli;

struct Settings : WorkloadChoice {
  int64_t micro_batch = 0;
  std::vector<int64_t> cpu_percents{0, 50};
  // Both sides round activations, and may part at a near tie between experts. A wrong convention gives
  // about 1.
  double tolerance = 0.15;
};

Table empty_table() {
  Table table("llrrrrrrll");
  table.add({"test", "kernels", "gatefuse tokens/s", "llama.cpp", "speed-up", "limit", "share", "difference",
             "check", ""});
  return table;
}

struct Report {
  Json list = Json::array();
  Table table = empty_table();
  bool passed = true;
};

// `cpu_percent` is llama.cpp's setting, if both have an expert cache.
void measure(const Settings& settings, OwnEngine& ours, LlamaEngine& theirs, const Workload& workload,
             const std::optional<Limits>& limits, const std::string& kernels, int64_t cpu_percent,
             Report& report) {
  WorkloadRun our_run(ours, workload, ours.vocabulary());
  WorkloadRun their_run(theirs, workload, ours.vocabulary());
  const std::array<TimedRun, 2> contenders{[&] { return our_run.time_once(); },
                                           [&] { return their_run.time_once(); }};
  const ExpertTally tally(ours);
  const std::vector<Timing> timings = settings.time(contenders, workload);
  const double rate = workload.timed_tokens() / timings[0].median;
  const double their_rate = workload.timed_tokens() / timings[1].median;
  const double difference = relative_difference(our_run.logits(), their_run.logits());
  const bool passed = difference <= settings.tolerance;
  report.passed = report.passed && passed;
  const std::optional<TimeLimit> limit = workload_limit(ours.decoder(), workload, limits);
  const double limit_rate = limit ? workload.timed_tokens() / limit->seconds() : 0;
  const size_t cache_bytes = ours.decoder().setup().placement.cache.bytes();
  const std::string cache =
      join_text("caches of ", bytes_text(static_cast<double>(cache_bytes)), "; gatefuse: ", tally.text(),
                "; llama.cpp: ", cpu_percent, "% of the misses on the CPU");
  report.table.add({workload.name(), kernels, number_text(rate), number_text(their_rate),
                    number_text(rate / their_rate), limit ? number_text(limit_rate) : "-",
                    limit ? share_text(rate / limit_rate) : "-", error_text(difference),
                    passed ? "ok" : "FAILED", cache_bytes != 0 ? cache : ""});
  report.list.push_back({{"test", workload.name()},
                         {"kernels", kernels},
                         {"tokens_per_second", rate},
                         {"llama_tokens_per_second", their_rate},
                         {"limit_tokens_per_second", limit ? Json(limit_rate) : Json()},
                         {"expert_cache_bytes", cache_bytes},
                         {"llama_cpu_percent", cpu_percent},
                         {"difference", difference},
                         {"passed", passed}});
}

// It keeps the same experts off the GPU as we do.
void load_peer(std::optional<LlamaEngine>& theirs, const Settings& settings, const DeviceInfo& info,
               engine::Decoder& ours) {
  const engine::Setup& setup = ours.setup();
  const int64_t micro_batch = settings.micro_batch != 0 ? settings.micro_batch
                              : info.host_memory        ? 512
                                                        : 4096;
  const bool is_cached = static_cast<bool>(setup.placement.cache);
  theirs.emplace(settings.path ? *settings.path : settings.saved_path.value_or(""), info, setup.threads,
                 is_cached ? ours.model().layers : setup.placement.host_layers, static_cast<int>(micro_batch),
                 setup.kv_type, is_cached);
}

int compare(const Settings& settings) {
  if (!settings.path && !settings.saved_path)
    fail(Status::invalid_argument, "llama.cpp reads a file, so give FILE or --save");
  const std::vector<engine::Options> all_options = settings.options_for_each_cache();
  if (all_options.size() > 1 && std::ranges::count(settings.cache_mebibytes, 0) != 0)
    fail(Status::invalid_argument,
         "--expert-cache: llama.cpp loads the model once, so expected no 0 in a list");
  const std::vector<std::unique_ptr<Device>> devices = settings.open_devices();
  const DeviceInfo& info = devices.front()->info();
  const std::shared_ptr<const gguf::File> file = settings.open();
  const models::Model model = models::read_model(*file);
  const std::optional<Limits> limits = measure_limits(*devices.front());
  std::string placement;
  std::optional<LlamaEngine> theirs;

  Report report;
  const auto measure_group = [&](OwnEngine& ours, const std::vector<Workload>& group,
                                 const std::string& kernels) {
    reserve_for(ours, group);
    placement = ours.decoder().setup().text;
    if (!theirs) load_peer(theirs, settings, info, ours.decoder());
    const size_t cache_bytes = ours.decoder().setup().placement.cache.bytes();
    for (const int64_t percent : cache_bytes != 0 ? settings.cpu_percents : std::vector<int64_t>{0}) {
      theirs->set_expert_cache(cache_bytes, static_cast<float>(percent) / 100);
      reserve_for(*theirs, group);
      for (const Workload& workload : group) {
        // Its prompts do not pass through the cache.
        if (workload.step_tokens == 1 || cache_bytes == 0 || percent == settings.cpu_percents.front())
          measure(settings, ours, *theirs, workload, limits, kernels, percent, report);
      }
    }
  };
  if (!settings.json) {
    print_field("model", file->label());
    print_field("device", device_text(info));
    print_field("peer", join_text("llama.cpp on ggml ", ggml_version()));
  }
  for (const engine::Options& options : all_options) {
    for (const std::unique_ptr<Device>& device : devices) {
      OwnEngine ours(model, *device, options);
      for (const std::vector<Workload>& group : settings.workloads())
        measure_group(ours, group, device->info().kernel_set);
    }
    if (settings.json) continue;
    print_field("memory", placement);
    print_line();
    std::exchange(report.table, empty_table()).print();
  }
  if (settings.json) print_json(report.list);
  if (!report.passed) print_error("the logits differ from llama.cpp's");
  return report.passed ? succeeded : failed;
}

}  // namespace
}  // namespace gatefuse::bench

int main(int argument_count, char** arguments) {
  using namespace gatefuse;
  bench::Settings settings;
  std::vector<cli::Option> options = settings.options();
  options.push_back({"--micro-batch", "N", "llama.cpp's (default: 4096 on a GPU, 512 on the CPU)",
                     &settings.micro_batch, 1, 1 << 16});
  options.push_back({"--cpu-share", "PERCENT,...",
                     "llama.cpp's --moe-cache-cpu-share, to try in turn (default: 0,50)",
                     &settings.cpu_percents, 0, 100});
  options.push_back(
      {"--tolerance", "E", "Of the logits' relative difference (default: 0.15)", &settings.tolerance, 0, 10});
  return cli::run_program(
      {"gatefuse-versus-llama", "Compare a whole model with llama.cpp, for speed and for its logits", options,
       [&] { return bench::compare(settings); }},
      argument_count, arguments);
}
