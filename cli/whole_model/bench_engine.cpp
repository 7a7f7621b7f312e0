// gatefuse bench engine: decoding and first tokens as a server would get them, through the scheduler.
#include "json.h"
#include "models/registry.h"
#include "subcommands.h"
#include "text.h"
#include "whole_model/named_sampling.h"
#include "whole_model/result_context.h"
#include "whole_model/scheduled_runs.h"
#include "whole_model/workload.h"

namespace gatefuse::cli {
namespace {

struct Settings : ModelChoice {
  std::vector<int64_t> requests{1, 128, 256};
  std::vector<std::string> samplings = sampling_names();
  int64_t prompt_tokens = 16;
  int64_t answer_tokens = 128;
  int64_t long_prompt_tokens = 32768;
  int64_t shared_tokens = 32000;
};

// Room for the largest test, so that one engine serves them all and preempts no request.
engine::Options sized_options(const Settings& settings) {
  constexpr int64_t spare_tokens = 256;  // of each request, whose last page is partly empty
  const int64_t requests = std::ranges::max(settings.requests);
  const int64_t short_length = settings.prompt_tokens + settings.answer_tokens;
  const int64_t context = std::max(requests != 0 ? short_length : 0, settings.long_prompt_tokens) + 1;
  engine::Options options = settings.engine_options();
  options.context = static_cast<int>(context);
  options.sequences = static_cast<int>(std::max<int64_t>(requests, 1));
  options.cache_tokens = std::max(requests * (short_length + spare_tokens), 2 * (context + spare_tokens));
  return options;
}

std::string fine_share_text(double fraction) { return number_text(100 * fraction) + "%"; }

class Report {
 public:
  Report() {
    decoding_.add(
        {"decoding", "sampling", "kernels", "tokens/s", "ms a step", "of greedy", "difference", "check"});
    first_tokens_.add(
        {"first token", "cache", "kernels", "cached", "time", "of cold", "difference", "check"});
  }

  // What all the following results have in common.
  void set_context(Json context) { context_ = std::move(context); }

  void add(const Crowd& crowd, std::span<const std::string> samplings,
           std::span<const DecodingResult> results) {
    const auto greedy = static_cast<size_t>(std::ranges::find(samplings, "greedy") - samplings.begin());
    const bool has_greedy = greedy < results.size();
    for (size_t index = 0; index < results.size(); ++index) {
      const auto [rate, runs, difference] = results[index];
      const double share = has_greedy ? rate / results[greedy].tokens_per_second : 0;
      decoding_.add({count_text(crowd.requests, "request"), samplings[index], context_["kernels"],
                     number_text(rate), number_text(crowd.requests * 1e3 / rate),
                     has_greedy ? fine_share_text(share) : "-", error_text(difference), verdict(difference)});
      list({{"test", "decoding"},
            {"requests", crowd.requests},
            {"sampling", samplings[index]},
            {"prompt_tokens", crowd.prompt_tokens},
            {"answer_tokens", crowd.answer_tokens},
            {"tokens_per_second", rate},
            {"share_of_greedy", has_greedy ? Json(share) : Json()}},
           runs, difference);
    }
    has_decoding_ = true;
  }

  void add(int prompt_tokens, std::span<const FirstTokenResult> results) {
    for (const FirstTokenResult& result : results) {
      const double share = result.seconds / results.front().seconds;
      first_tokens_.add({count_text(prompt_tokens, "token"), result.cache, context_["kernels"],
                         std::to_string(result.cached_tokens), duration_text(result.seconds),
                         fine_share_text(share), error_text(result.difference), verdict(result.difference)});
      list({{"test", "first token"},
            {"cache", result.cache},
            {"prompt_tokens", prompt_tokens},
            {"cached_tokens", result.cached_tokens},
            {"seconds", result.seconds},
            {"share_of_cold", share}},
           result.runs, result.difference);
    }
    has_first_tokens_ = true;
  }

  void print(bool json) const {
    if (json) return print_json(list_);
    for (const auto& [table, filled] :
         {std::pair{&decoding_, has_decoding_}, {&first_tokens_, has_first_tokens_}}) {
      if (!filled) continue;
      print_line();
      table->print();
    }
  }

  bool passed() const { return passed_; }

 private:
  static const char* verdict(double difference) { return difference <= largest_difference ? "ok" : "FAILED"; }

  void list(Json result, size_t runs, double difference) {
    const bool passed = difference <= largest_difference;
    passed_ = passed_ && passed;
    result.update({{"runs", runs}, {"passed", passed}, {"difference", difference}});
    result.update(context_);
    list_.push_back(std::move(result));
  }

  Json context_;
  Json list_ = Json::array();
  Table decoding_{"lllrrrrl"};
  Table first_tokens_{"lllrrrrl"};
  bool has_decoding_ = false;
  bool has_first_tokens_ = false;
  bool passed_ = true;
};

int bench_engine(const Settings& settings) {
  const auto long_prompt = static_cast<int>(settings.long_prompt_tokens);
  if (long_prompt != 0 && settings.shared_tokens >= long_prompt) {
    fail(Status::invalid_argument, "--shared: expected fewer than the ", long_prompt,
         " tokens of --long-prompt, got ", settings.shared_tokens);
  }
  const engine::Options options = sized_options(settings);
  const std::vector<std::unique_ptr<Device>> devices = settings.open_devices();
  const std::shared_ptr<const gguf::File> file = settings.open();
  const models::Model model = models::read_model(*file);
  if (!settings.json) {
    print_field("model", file->label());
    print_field("device", device_text(devices.front()->info()));
  }
  Report report;
  for (const std::unique_ptr<Device>& device : devices) {
    engine::Engine engine(model, *device, options);
    if (!settings.json) print_field("memory", engine.setup().text);
    report.set_context(result_context(*file, model, engine.setup(), device->info()));
    ScheduledRuns runs(engine);
    for (const int64_t requests : settings.requests) {
      if (requests == 0) continue;
      const Crowd crowd{static_cast<int>(requests), static_cast<int>(settings.prompt_tokens),
                        static_cast<int>(settings.answer_tokens)};
      report.add(crowd, settings.samplings, runs.time_decoding(crowd, settings.samplings, settings.seconds));
    }
    if (long_prompt == 0) continue;
    report.add(long_prompt, runs.time_first_token(long_prompt, static_cast<int>(settings.shared_tokens),
                                                  settings.seconds));
  }
  report.print(settings.json);
  if (!report.passed()) print_error("an answer differs from what the same tokens give alone and cold");
  return report.passed() ? succeeded : failed;
}

}  // namespace

Command bench_engine_command() {
  constexpr double longest = 1 << 22;
  const auto settings = std::make_shared<Settings>();
  const std::vector<Option> options = settings->options_with(
      {{"--requests", "N,...", "Decode this many at once; 0 for none", &settings->requests, 0, 4096},
       {"--sampling", "NAME,...", "Settings to time in turn, among " + joined(sampling_names()),
        &settings->samplings, 0, 0, sampling_names()},
       {"--draft", "WHO", "none (default), auto, lookup, head, or the file of a head or a draft model",
        &settings->draft},
       {"--prompt", "N", "The tokens of each request's prompt", &settings->prompt_tokens, 1, longest},
       {"--tokens", "N", "The tokens of each request's answer", &settings->answer_tokens, 2, longest},
       {"--long-prompt", "N", "Time the first token of a prompt this long; 0 for none",
        &settings->long_prompt_tokens, 0, longest},
       {"--shared", "N", "How many of its tokens an earlier request had too", &settings->shared_tokens, 1,
        longest}});
  return {"engine", "Time decoding with sampling, and first tokens, through the scheduler", options,
          [settings] { return bench_engine(*settings); }};
}

}  // namespace gatefuse::cli
