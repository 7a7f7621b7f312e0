// Rounds with an MTP head on gatefuse and on an installed llama.cpp: their cost, and the logits of the
// drafts.
#include "base/cpu_allowance.h"
#include "json.h"
#include "llama_rounds.h"
#include "models/draft_model.h"
#include "models/registry.h"
#include "text.h"
#include "whole_model/round_costs.h"
#include "whole_model/workload.h"

namespace gatefuse::bench {
namespace {

using namespace cli;

struct Settings : RoundChoice {
  double tolerance = 0.15;  // as for the model's own logits
  bool skips_timing = false;
};

Json time_rounds(const Settings& settings, const RoundRuns& runs, OwnRounds& ours, LlamaRounds& theirs) {
  Json list = Json::array();
  for (const int64_t count : settings.drafts) {
    const auto drafts = static_cast<int>(count);
    std::vector<TimedRun> contenders{[&] { return runs.plain_steps(theirs); },
                                     [&] { return runs.rounds(theirs, drafts, drafts); },
                                     [&] { return runs.plain_steps(ours); }};
    for (const int64_t parts : settings.shortlists) {
      contenders.emplace_back([&, parts] {
        ours.shortlist_parts = static_cast<int>(parts);
        return runs.rounds(ours, drafts, drafts);
      });
    }
    const std::vector<Timing> timings = time_in_turns(contenders, settings.seconds, "rounds");
    const auto add = [&](const char* name, int64_t parts, const Timing& plain, const Timing& round) {
      list.push_back({{"engine", name},
                      {"drafts", drafts},
                      {"shortlist", ours.runner().setup().drafts.shortlist(static_cast<int>(parts))},
                      {"step_seconds", plain.median},
                      {"round_seconds", round.median},
                      {"plain_steps", round.median / plain.median}});
    };
    for (size_t index = 0; index < settings.shortlists.size(); ++index)
      add("gatefuse", settings.shortlists[index], timings[2], timings[3 + index]);
    add("llama.cpp", 1, timings[0], timings[1]);
  }
  return list;
}

// For each draft of a chain that follows rounds on our side, and the same text as a prompt on theirs.
struct Logits {
  std::vector<double> differences;
  std::vector<std::vector<float>> their_first;  // for tests that run without llama.cpp
};

Logits compare_logits(const RoundRuns& runs, OwnRounds& ours, LlamaRounds& theirs, int depth) {
  const std::span<const int32_t> text = runs.mixed_rounds(ours, depth);
  Logits result;
  auto& [differences, their_first] = result;
  for (const std::vector<float>& logits : theirs.chain_logits(text, ours.drafts(depth))) {
    differences.push_back(
        relative_difference(ours.runner().last_draft_logits(static_cast<int>(differences.size())), logits));
    their_first.emplace_back(logits.begin(), logits.begin() + std::min<size_t>(logits.size(), 4));
  }
  return result;
}

void print(const Json& rounds, std::span<const double> differences) {
  Table table("lrrrrr");
  table.add({"engine", "drafts", "shortlist", "ms a plain step", "ms a round", "plain steps"});
  for (const Json& row : rounds) {
    table.add({row["engine"], row["drafts"].dump(), row["shortlist"].dump(),
               number_text(row["step_seconds"].get<double>() * 1e3),
               number_text(row["round_seconds"].get<double>() * 1e3),
               number_text(row["plain_steps"].get<double>())});
  }
  std::vector<std::string> texts;
  for (const double difference : differences) texts.push_back(error_text(difference));
  print_field("logits", "the drafts' differ by " + joined(texts));
  print_line();
  if (!rounds.empty()) table.print();
}

int compare(const Settings& settings) {
  if (!settings.path && !settings.saved_path)
    fail(Status::invalid_argument, "llama.cpp reads a file, so give FILE or --save");
  const std::unique_ptr<Device> device = std::move(settings.open_devices().front());
  const std::shared_ptr<const gguf::File> file = settings.open();
  const models::Model model = models::read_model(*file);
  const engine::Options options = settings.engine_options();
  OwnRounds ours(settings.prepare(model, *device), *device, options.progress);
  const models::DraftModel* drafter = ours.runner().model().drafter.get();
  if (drafter == nullptr || !drafter->is_head())
    fail(Status::invalid_argument, "expected a model with an MTP head, got ", ours.runner().setup().text);
  const auto depth = static_cast<int>(std::ranges::max(settings.drafts));
  LlamaRounds theirs(settings.path ? *settings.path : settings.saved_path.value_or(""),
                     drafter->file ? std::optional(drafter->file->parts().front().path) : std::nullopt,
                     device->info(), options.threads != 0 ? options.threads : cpu_allowance(),
                     settings.context(), depth);
  const RoundRuns runs(settings, model.vocabulary());
  const Json rounds = settings.skips_timing ? Json::array() : time_rounds(settings, runs, ours, theirs);
  const auto [differences, their_first] = compare_logits(runs, ours, theirs, depth);
  const bool passed = std::ranges::all_of(differences, [&](double one) { return one <= settings.tolerance; });
  if (settings.json) {
    print_json({{"rounds", rounds},
                {"differences", differences},
                {"llama_logits", their_first},
                {"passed", passed}});
  } else {
    print_field("model", file->label());
    print_field("device", device_text(device->info()));
    print_field("peer", join_text("llama.cpp on ggml ", ggml_version()));
    print(rounds, differences);
  }
  if (!passed) print_error("the drafts' logits differ from llama.cpp's");
  return passed ? succeeded : failed;
}

}  // namespace
}  // namespace gatefuse::bench

int main(int argument_count, char** arguments) {
  using namespace gatefuse;
  bench::Settings settings;
  std::vector<cli::Option> options = settings.options();
  options.push_back(
      {"--tolerance", "E", "Of the logits' relative difference (default: 0.15)", &settings.tolerance, 0, 10});
  options.push_back({"--logits-only", "", "Time nothing, as where llama.cpp cannot take tokens back",
                     &settings.skips_timing});
  return cli::run_program({"gatefuse-versus-llama-drafts", "Compare rounds with an MTP head with llama.cpp's",
                           options, [&] { return bench::compare(settings); }},
                          argument_count, arguments);
}
