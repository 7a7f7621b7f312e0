// gatefuse bench residual_norm, qk_norm_rope, gated_activation, split_qkv and kv_append.
#include "chain/chain_choice.h"
#include "chain/time_limit.h"
#include "json.h"
#include "rows/row_run.h"
#include "subcommands.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::cli {
namespace {

struct Settings {
  const char* operation = "";
  Workload (*make)(const BlockShape&, Type) = nullptr;
  DeviceChoice device;
  std::string kernel_set;
  std::string shape = block_shapes().front().name;
  std::string type = "f16";
  std::vector<int64_t> tokens{1, 8192};
  double seconds = 0.3;
  bool json = false;
};

struct Measurement {
  int64_t tokens;
  const char* kernel;
  conformance::Verdict verdict;
  Timing timing;
  double bytes;
  bool past_cache;

  double rate() const { return bytes / timing.median; }
};

// What the operators are held against: a copy where the device measures one, and otherwise plain reading.
struct Bandwidth {
  const char* kind;
  double bytes_per_second;
};

std::optional<Bandwidth> measure_bandwidth(Device& device) {
  const std::optional<Limits> limits = measure_limits(device);
  if (!limits) return {};
  if (limits->copy_bytes_per_second != 0) return Bandwidth{"copy", limits->copy_bytes_per_second};
  return Bandwidth{"read", limits->read_bytes_per_second};
}

Measurement measure(Device& device, const Workload& workload, int64_t tokens, double seconds) {
  RowRun run(device, workload, tokens);
  const conformance::Verdict verdict = run.check();
  const TimedRun timed = [&] { return run.time_once(); };
  const Timing timing = time_in_turns({&timed, 1}, seconds, "timing " + count_text(tokens, "token")).front();
  return {tokens,
          run.kernel(),
          verdict,
          timing,
          static_cast<double>(tokens * workload.token_bytes),
          static_cast<size_t>(run.data_bytes()) >= 4 * device.info().cache_bytes};
}

void print_as_json(const Settings& settings, const DeviceInfo& device,
                   const std::optional<Bandwidth>& bandwidth, const std::vector<Measurement>& results) {
  Json list = Json::array();
  for (const Measurement& result : results) {
    Json entry;
    entry["operator"] = settings.operation;
    entry["tokens"] = result.tokens;
    entry["us_per_call"] = result.timing.median * 1e6;
    entry["fastest_us"] = result.timing.fastest * 1e6;
    entry["runs"] = result.timing.runs;
    entry["bytes"] = result.bytes;
    entry["gb_per_second"] = result.rate() / 1e9;
    entry["bandwidth"] = bandwidth ? Json(bandwidth->kind) : Json();
    entry["share_of_limit"] = bandwidth ? Json(result.rate() / bandwidth->bytes_per_second) : Json();
    entry["past_cache"] = result.past_cache;
    entry["passed"] = result.verdict.passed;
    entry["error"] = result.verdict.error;
    entry["error_bound"] = result.verdict.bound;
    entry["shape"] = settings.shape;
    entry["type"] = find_type(settings.type)->name;
    entry["device"] = device.name;
    entry["hardware"] = device.description;
    entry["threads"] = device.threads;
    entry["kernels"] = device.kernel_set;
    entry["kernel"] = result.kernel;
    list.push_back(std::move(entry));
  }
  print_json(list);
}

void print_as_table(const Settings& settings, const DeviceInfo& device,
                    const std::optional<Bandwidth>& bandwidth, const std::vector<Measurement>& results) {
  print_field("operator", join_text(settings.operation, " of ", settings.shape, ", ", settings.type));
  print_field("device", join_text(device_text(device), ", ", device.kernel_set, " kernels"));
  if (bandwidth)
    print_field("limit", join_text(bandwidth->kind, " bandwidth ",
                                   number_text(bandwidth->bytes_per_second / 1e9), " GB/s"));
  Table table("rrrrlrl");
  table.add({"tokens", "µs a call", "GB/s", "share", "data", "error", "check"});
  for (const Measurement& result : results) {
    table.add({to_text(result.tokens), number_text(result.timing.median * 1e6),
               number_text(result.rate() / 1e9),
               bandwidth ? share_text(result.rate() / bandwidth->bytes_per_second) : "-",
               result.past_cache ? "memory" : "partly cached", error_text(result.verdict.error),
               result.verdict.passed ? "ok" : "FAILED"});
  }
  print_line();
  table.print();
}

int bench_rows(const Settings& settings) {
  const std::unique_ptr<Device> device = settings.device.open(settings.kernel_set);
  const BlockShape& shape = *std::ranges::find_if(
      block_shapes(), [&](const BlockShape& one) { return one.name == settings.shape; });
  const Workload workload = settings.make(shape, find_type(settings.type)->type);
  const std::optional<Bandwidth> bandwidth = measure_bandwidth(*device);
  std::vector<Measurement> results;
  const auto print = [&] {
    (settings.json ? print_as_json : print_as_table)(settings, device->info(), bandwidth, results);
  };
  try {
    for (const int64_t tokens : settings.tokens)
      results.push_back(measure(*device, workload, tokens, settings.seconds));
  } catch (const std::exception&) {
    if (!results.empty()) print();
    throw;
  }
  print();
  const auto wrong =
      std::ranges::find_if(results, [](const Measurement& result) { return !result.verdict.passed; });
  if (wrong == results.end()) return succeeded;
  print_error(join_text("wrong output at ", count_text(wrong->tokens, "token"), ": ", wrong->verdict.detail));
  return failed;
}

Command command_for(const char* operation, const char* summary, Workload (*make)(const BlockShape&, Type)) {
  const auto settings = std::make_shared<Settings>(Settings{operation, make});
  std::vector<std::string> names;
  for (const BlockShape& shape : block_shapes()) names.emplace_back(shape.name);
  std::vector<Option> options{{.name = "--shape",
                               .value = "NAME",
                               .help = "One of " + joined(names) + " (default: the first)",
                               .target = &settings->shape,
                               .choices = names},
                              {.name = "--type",
                               .value = "TYPE",
                               .help = "Of the activations: f16 (default), bf16 or f32",
                               .target = &settings->type,
                               .choices = {"f16", "bf16", "f32"}}};
  settings->device.declare(options);
  options.insert(
      options.end(),
      {{"--kernels", "NAME", "The kernel set (see `gatefuse devices`)", &settings->kernel_set},
       {"--tokens", "N,...", "The numbers of tokens to time (default: 1,8192)", &settings->tokens, 1,
        max_tokens},
       {"--seconds", "S", "Time spent on each measurement (default: 0.3)", &settings->seconds, 0, 3600},
       {"--json", "", "Print JSON", &settings->json}});
  return {operation, summary, options, [settings] { return bench_rows(*settings); }};
}

}  // namespace

std::vector<Command> bench_rows_commands() {
  return {
      command_for(ResidualNorm::name, "Time the residual update with its norm", residual_norm_workload),
      command_for(QkNormRope::name, "Time the norm and rotation of queries and keys", qk_norm_rope_workload),
      command_for(GatedActivation::name, "Time the gated activation", gated_activation_workload),
      command_for(SplitQkv::name, "Time the split of a fused panel", split_qkv_workload),
      command_for(KvAppend::name, "Time the writing of keys and values to a cache", kv_append_workload)};
}

}  // namespace gatefuse::cli
