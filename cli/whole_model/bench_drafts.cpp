// gatefuse bench drafts: what a round of speculative decoding costs, in plain steps.
#include "json.h"
#include "models/registry.h"
#include "subcommands.h"
#include "text.h"
#include "whole_model/result_context.h"
#include "whole_model/round_costs.h"
#include "whole_model/workload.h"

namespace gatefuse::cli {
namespace {

struct Settings : RoundChoice {
  bool stages = false;
};

struct Test {
  const char* name;
  int drafts = 0;
  int depth = 0;
  int shortlist_parts = 1;
};

// The first is the plain step.
std::vector<Test> tests_of(const Settings& settings, bool has_chains) {
  std::vector<Test> tests{{"plain step"}};
  if (has_chains) tests.push_back({"step without drafts"});
  for (const int64_t count : settings.drafts) {
    const auto drafts = static_cast<int>(count);
    tests.push_back({"round of lookup", drafts});
    for (const int64_t parts : has_chains ? settings.shortlists : std::vector<int64_t>{})
      tests.push_back({"whole round", drafts, drafts, static_cast<int>(parts)});
  }
  return tests;
}

// Between the first draft's logits after rounds that took tokens back, and after the same text as a prompt.
double difference_from_cold(OwnRounds& engine, const RoundRuns& runs) {
  const std::span<const int32_t> text = runs.mixed_rounds(engine, 1);
  const std::vector<float> logits = engine.runner().last_draft_logits(0);
  engine.start(text.first(text.size() - 1));
  engine.forces_draws = true;
  engine.round({text.last(2).first(1), 1, text.back(), 1});
  engine.forces_draws = false;
  return chain_difference(engine, {&logits, 1});
}

Json stages_of(engine::Runner& runner, bool has_chain) {
  Json stages = Json::object();
  for (const auto& [name, seconds] : runner.profile_last_pass()) stages[name] = seconds * 1e6;
  for (const auto& [name, seconds] : has_chain ? runner.profile_last_drafts() : std::vector<StageTime>{})
    stages["drafting: " + name] = seconds * 1e6;
  return stages;
}

struct Report {
  Json list = Json::array();
  Table table{"llrrrrl"};
  bool passed = true;
};

void measure(const Settings& settings, OwnRounds& engine, const Json& context, Report& report) {
  const engine::DraftSetup& drafts = engine.runner().setup().drafts;
  const bool has_chains = drafts.vocabulary != 0;
  const RoundRuns runs(settings, engine.runner().model().vocabulary());
  const std::vector<Test> tests = tests_of(settings, has_chains);
  std::vector<TimedRun> contenders{[&] { return runs.plain_steps(engine); }};
  for (const Test& test : std::span(tests).subspan(1)) {
    contenders.emplace_back([&, test] {
      engine.shortlist_parts = test.shortlist_parts;
      return runs.rounds(engine, test.drafts, test.depth);
    });
  }
  const std::vector<Timing> timings = time_in_turns(contenders, settings.seconds, "rounds");
  const double difference = has_chains ? difference_from_cold(engine, runs) : 0;
  const bool passed = difference <= largest_difference;
  report.passed = report.passed && passed;
  if (has_chains && !settings.json)
    print_field("check",
                join_text(passed ? "ok" : "FAILED", ", with a difference of ", error_text(difference)));
  for (size_t index = 0; index < tests.size(); ++index) {
    const Test& test = tests[index];
    Json stages = Json::object();
    if (settings.stages) {
      contenders[index]();
      stages = stages_of(engine.runner(), has_chains && index != 0);
    }
    std::vector<std::string> parts;
    for (const auto& stage : stages.items())
      parts.push_back(stage.key() + " " + number_text(stage.value().get<double>()));
    const double steps = timings[index].median / timings.front().median;
    const int shortlist = test.depth != 0 ? drafts.shortlist(test.shortlist_parts) : 0;
    report.table.add({test.name, context["kernels"], std::to_string(test.drafts),
                      shortlist != 0 ? std::to_string(shortlist) : "-",
                      number_text(timings[index].median * 1e3), number_text(steps), joined(parts, " | ")});
    report.list.push_back({{"test", test.name},
                           {"drafts", test.drafts},
                           {"shortlist", shortlist != 0 ? Json(shortlist) : Json()},
                           {"seconds", timings[index].median},
                           {"plain_steps", steps},
                           {"runs", timings[index].runs},
                           {"stages_us", stages},
                           {"passed", passed},
                           {"difference", has_chains ? Json(difference) : Json()}});
    report.list.back().update(context);
  }
}

int bench_drafts(const Settings& settings) {
  const std::vector<std::unique_ptr<Device>> devices = settings.open_devices();
  const std::shared_ptr<const gguf::File> file = settings.open();
  const models::Model model = models::read_model(*file);
  if (!settings.json) {
    print_field("model", file->label());
    print_field("device", device_text(devices.front()->info()));
  }
  Report report;
  report.table.add(
      {"test", "kernels", "drafts", "shortlist", "ms", "plain steps", settings.stages ? "stages, µs" : ""});
  for (const std::unique_ptr<Device>& device : devices) {
    OwnRounds engine(settings.prepare(model, *device), *device, settings.engine_options().progress);
    const engine::Setup& setup = engine.runner().setup();
    if (!settings.json) print_field("memory", setup.text);
    measure(settings, engine, result_context(*file, model, setup, device->info()), report);
  }
  if (settings.json) {
    print_json(report.list);
  } else {
    print_line();
    report.table.print();
  }
  if (!report.passed)
    print_error("a draft's logits after rounds differ from those after the same text as a prompt");
  return report.passed ? succeeded : failed;
}

}  // namespace

Command bench_drafts_command() {
  const auto settings = std::make_shared<Settings>();
  std::vector<Option> options = settings->options();
  options.push_back({"--stages", "", "Also time the stages of each test's last round", &settings->stages});
  return {"drafts", "Time a round of speculative decoding against a plain step", options,
          [settings] { return bench_drafts(*settings); }};
}

}  // namespace gatefuse::cli
