// The whole-model benchmark on gatefuse and on an installed llama.cpp, with the same file and token ids.
#include "base/cpu_allowance.h"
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
  // Both sides round activations, and may part at a near tie between experts. A wrong convention gives
  // about 1.
  double tolerance = 0.15;
};

int compare(const Settings& settings) {
  if (!settings.path && !settings.saved_path)
    fail(Status::invalid_argument, "llama.cpp reads a file, so give FILE or --save");
  const engine::Options options = settings.engine_options();
  const std::vector<std::unique_ptr<Device>> devices = settings.open_devices();
  const DeviceInfo& info = devices.front()->info();
  const std::shared_ptr<const gguf::File> file = settings.open();
  const models::Model model = models::read_model(*file);
  const std::optional<Limits> limits = measure_limits(*devices.front());
  std::string placement;
  std::optional<LlamaEngine> theirs;
  const int threads = options.threads != 0 ? options.threads : cpu_allowance();
  const int64_t micro_batch = settings.micro_batch != 0 ? settings.micro_batch
                              : info.host_memory        ? 512
                                                        : 4096;

  Json list = Json::array();
  Table table("llrrrrrrl");
  table.add({"test", "kernels", "gatefuse tokens/s", "llama.cpp", "speed-up", "limit", "share", "difference",
             "check"});
  int exit_code = succeeded;
  for (const std::unique_ptr<Device>& device : devices) {
    OwnEngine ours(model, *device, options);
    for (const std::vector<Workload>& group : settings.workloads()) {
      reserve_for(ours, group);
      placement = ours.decoder().setup().text;
      if (!theirs) {
        theirs.emplace(settings.path ? *settings.path : settings.saved_path.value_or(""), info, threads,
                       ours.decoder().setup().placement.host_layers, static_cast<int>(micro_batch),
                       options.kv_type);
      }
      reserve_for(*theirs, group);
      for (const Workload& workload : group) {
        WorkloadRun our_run(ours, workload, ours.vocabulary());
        WorkloadRun their_run(*theirs, workload, ours.vocabulary());
        const std::array<TimedRun, 2> contenders{[&] { return our_run.time_once(); },
                                                 [&] { return their_run.time_once(); }};
        const std::vector<Timing> timings = time_in_turns(contenders, settings.seconds, workload.name());
        const double rate = workload.timed_tokens() / timings[0].median;
        const double their_rate = workload.timed_tokens() / timings[1].median;
        const double difference = relative_difference(our_run.logits(), their_run.logits());
        const bool passed = difference <= settings.tolerance;
        if (!passed) exit_code = failed;
        const std::optional<TimeLimit> limit = workload_limit(ours.decoder(), workload, limits);
        const double limit_rate = limit ? workload.timed_tokens() / limit->seconds() : 0;
        table.add({workload.name(), device->info().kernel_set, number_text(rate), number_text(their_rate),
                   number_text(rate / their_rate), limit ? number_text(limit_rate) : "-",
                   limit ? share_text(rate / limit_rate) : "-", error_text(difference),
                   passed ? "ok" : "FAILED"});
        list.push_back({{"test", workload.name()},
                        {"kernels", device->info().kernel_set},
                        {"tokens_per_second", rate},
                        {"llama_tokens_per_second", their_rate},
                        {"limit_tokens_per_second", limit ? Json(limit_rate) : Json()},
                        {"difference", difference},
                        {"passed", passed}});
      }
    }
  }
  if (settings.json) {
    print_json(list);
  } else {
    print_field("model", file->label());
    print_field("device", device_text(info));
    print_field("memory", placement);
    print_field("peer", join_text("llama.cpp on ggml ", ggml_version()));
    print_line();
    table.print();
  }
  if (exit_code != succeeded) print_error("the logits differ from llama.cpp's");
  return exit_code;
}

}  // namespace
}  // namespace gatefuse::bench

int main(int argument_count, char** arguments) {
  using namespace gatefuse;
  bench::Settings settings;
  std::vector<cli::Option> options = settings.options();
  options.push_back({"--micro-batch", "N", "llama.cpp's (default: 4096 on a GPU, 512 on the CPU)",
                     &settings.micro_batch, 1, 1 << 16});
  options.push_back(
      {"--tolerance", "E", "Of the logits' relative difference (default: 0.15)", &settings.tolerance, 0, 10});
  return cli::run_program(
      {"gatefuse-versus-llama", "Compare a whole model with llama.cpp, for speed and for its logits", options,
       [&] { return bench::compare(settings); }},
      argument_count, arguments);
}
