// gatefuse bench model: tokens a second of a whole model.
#include "json.h"
#include "models/registry.h"
#include "subcommands.h"
#include "text.h"
#include "whole_model/result_context.h"
#include "whole_model/workload_limit.h"

namespace gatefuse::cli {
namespace {

struct Settings : WorkloadChoice {
  bool stages = false;
};

struct Report {
  Json list = Json::array();
  Table table{"llrrrrlrll"};
  bool passed = true;
};

void measure(const Settings& settings, OwnEngine& engine, const Workload& workload,
             const std::optional<TimeLimit>& limit, const Json& context, Report& report) {
  WorkloadRun run(engine, workload, engine.vocabulary());
  const TimedRun contender = [&] { return run.time_once(); };
  const ExpertTally tally(engine);
  const Timing timing = settings.time({&contender, 1}, workload).front();
  Json stages = Json::object();
  std::vector<std::string> parts;
  const weights::CacheCounts experts = tally.counts();
  if (const std::string text = tally.text(); !text.empty()) parts.push_back(text);
  for (const auto& [name, seconds] :
       settings.stages ? engine.decoder().runner().profile_last_pass() : std::vector<StageTime>{}) {
    stages[name] = seconds * 1e6;
    parts.push_back(name + " " + number_text(seconds * 1e6));
  }
  const double difference = relative_difference(run.logits(), run.logits_again());
  const bool passed = difference <= largest_difference;
  report.passed = report.passed && passed;
  const double rate = workload.timed_tokens() / timing.median;
  const double limit_rate = limit ? workload.timed_tokens() / limit->seconds() : 0;
  report.table.add({workload.name(), context["kernels"], number_text(rate),
                    number_text(timing.median * 1e3 / workload.steps), limit ? number_text(limit_rate) : "-",
                    limit ? share_text(rate / limit_rate) : "-", limit ? limit->cause() : "-",
                    error_text(difference), passed ? "ok" : "FAILED", joined(parts, " | ")});
  report.list.push_back({{"test", workload.name()},
                         {"tokens_per_second", rate},
                         {"limit_tokens_per_second", limit ? Json(limit_rate) : Json()},
                         {"share_of_limit", limit ? Json(rate / limit_rate) : Json()},
                         {"limited_by", limit ? Json(limit->cause()) : Json()},
                         {"runs", timing.runs},
                         {"sequences", workload.sequences},
                         {"depth", workload.depth},
                         {"steps", workload.steps},
                         {"step_tokens", workload.step_tokens},
                         {"stages_us", stages},
                         {"expert_hits", experts.hits},
                         {"experts_copied", experts.copied},
                         {"experts_on_cpu", experts.computed},
                         {"passed", passed},
                         {"difference", difference}});
  report.list.back().update(context);
}

int bench_model(const Settings& settings) {
  const std::vector<engine::Options> all_options = settings.options_for_each_cache();
  const std::vector<std::unique_ptr<Device>> devices = settings.open_devices();
  const std::shared_ptr<const gguf::File> file = settings.open();
  const models::Model model = models::read_model(*file);
  const std::optional<Limits> limits = measure_limits(*devices.front());
  if (!settings.json) {
    print_field("model", file->label());
    print_field("device", device_text(devices.front()->info()));
    if (limits) print_field("limits", limits_text(*limits));
  }
  Report report;
  report.table.add({"test", "kernels", "tokens/s", "ms a step", "limit", "share", "bound by", "difference",
                    "check", settings.stages ? "stages, µs a step" : ""});
  for (const std::unique_ptr<Device>& device : devices) {
    for (const engine::Options& options : all_options) {
      OwnEngine engine(model, *device, options);
      for (const std::vector<Workload>& group : settings.workloads()) {
        reserve_for(engine, group);
        const engine::Setup& setup = engine.decoder().setup();
        if (!settings.json) print_field("memory", setup.text);
        const Json context = result_context(*file, model, setup, device->info());
        for (const Workload& workload : group)
          measure(settings, engine, workload, workload_limit(engine.decoder(), workload, limits), context,
                  report);
      }
    }
  }
  if (settings.json) {
    print_json(report.list);
  } else {
    print_line();
    report.table.print();
  }
  if (!report.passed) print_error("the logits differ between two ways of feeding the same tokens");
  return report.passed ? succeeded : failed;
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
