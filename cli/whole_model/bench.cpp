// gatefuse bench model: tokens a second of a whole model.
#include "decoder/architectures.h"
#include "json.h"
#include "subcommands.h"
#include "text.h"
#include "whole_model/workload.h"

namespace gatefuse::cli {
namespace {

// Rounding differs between kernels, and can change a near tie between experts. A wrong cache gives about 1.
constexpr double largest_difference = 0.1;

struct Settings : ModelChoice {
  bool stages = false;
};

int bench_model(const Settings& settings) {
  const decoder::Options options = settings.decoder_options();
  const std::unique_ptr<Device> device = settings.device.open();
  const std::shared_ptr<const gguf::File> file = settings.open();
  OwnEngine engine(decoder::read_model(*file), *device, options);
  if (!settings.json) {
    print_field("model", file->label());
    print_field("device", device_text(device->info()));
  }
  Json list = Json::array();
  Table table("lrrrll");
  table.add(
      {"test", "tokens/s", "ms a step", "difference", "check", settings.stages ? "stages, µs a step" : ""});
  int exit_code = succeeded;
  for (const std::vector<Workload>& group : settings.workloads()) {
    reserve_for(engine, group);
    decoder::Decoder& decoder = engine.decoder();
    const std::string placement = decoder.placement().text(decoder.model(), device->info());
    if (!settings.json) print_field("memory", placement);
    for (const Workload& workload : group) {
      WorkloadRun run(engine, workload, engine.vocabulary());
      const TimedRun contender = [&] { return run.time_once(); };
      const Timing timing = time_in_turns({&contender, 1}, settings.seconds, workload.name()).front();
      Json stages = Json::object();
      std::vector<std::string> parts;
      for (const auto& [name, seconds] :
           settings.stages ? decoder.profile_last_pass() : std::vector<StageTime>{}) {
        stages[name] = seconds * 1e6;
        parts.push_back(name + " " + number_text(seconds * 1e6));
      }
      const double difference = relative_difference(run.logits(), run.logits_again());
      const bool passed = difference <= largest_difference;
      if (!passed) exit_code = failed;
      const double rate = workload.timed_tokens() / timing.median;
      table.add({workload.name(), number_text(rate), number_text(timing.median * 1e3 / workload.steps),
                 error_text(difference), passed ? "ok" : "FAILED", joined(parts, " | ")});
      list.push_back({{"test", workload.name()},
                      {"tokens_per_second", rate},
                      {"runs", timing.runs},
                      {"sequences", workload.sequences},
                      {"depth", workload.depth},
                      {"steps", workload.steps},
                      {"step_tokens", workload.step_tokens},
                      {"stages_us", stages},
                      {"passed", passed},
                      {"difference", difference},
                      {"model", file->label()},
                      {"layers", decoder.model().layers.size()},
                      {"cpu_expert_layers", decoder.placement().host_layers},
                      {"device_bytes", decoder.placement().device_bytes()},
                      {"device", device->info().name},
                      {"hardware", device->info().description}});
    }
  }
  if (settings.json) {
    print_json(list);
  } else {
    print_line();
    table.print();
  }
  if (exit_code != succeeded) print_error("the logits differ between two ways of feeding the same tokens");
  return exit_code;
}

}  // namespace

Command bench_model_command() {
  const auto settings = std::make_shared<Settings>();
  std::vector<Option> options = settings->options();
  options.push_back({"--stages", "", "Also time the stages of each test's last pass", &settings->stages});
  return {"model", "Time a whole model's decoding and prefill, and check its logits", options,
          [settings] { return bench_model(*settings); }};
}

}  // namespace gatefuse::cli
