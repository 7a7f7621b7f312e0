// gatefuse bench attention, and gatefuse bench cached_attention.
#include <algorithm>

#include "attention/workload.h"
#include "chain/time_limit.h"
#include "device_choice.h"
#include "json.h"
#include "subcommands.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::cli {
namespace {

constexpr double most_tokens = 1 << 24;

std::vector<AttentionShape> presets(bool cached) {
  if (cached) {
    return {{"qwen3-30b-a3b", 1, 32, 4, 1, 8192, 128, true, true},
            {"qwen3.5-35b-a3b", 1, 16, 2, 1, 8192, 256, true, true},
            {"gpt-oss-20b", 1, 64, 8, 1, 8192, 64, true, true},
            {"olmoe", 1, 16, 16, 1, 8192, 128, true, true}};
  }
  return {{"minimax-h3", 1, 56, 56, 8192, 8192, 128, false},
          {"moss-image", 1, 24, 24, 4096, 4096, 128, false},
          {"qwen3-30b-a3b", 1, 32, 4, 8192, 8192, 128, true},
          {"qwen3-30b-a3b-batch", 4, 32, 4, 2048, 2048, 128, true},
          {"minimax-h3-vit", 8, 32, 32, 1800, 1800, 64, false},
          {"qwen3.5-35b-a3b", 1, 16, 2, 8192, 8192, 256, true}};
}

// A size of 0 keeps the preset's.
struct Settings {
  bool cached = false;
  DeviceChoice device;
  std::vector<std::string> names;
  std::vector<int64_t> sequences{0};
  std::vector<int64_t> keys{0};
  std::vector<int64_t> queries{0};
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t size = 0;
  int64_t window = 0;
  int64_t page_tokens = 0;
  int64_t table_width = 0;
  bool settled = false;
  std::string type = "f16";
  std::string query_type;
  bool batch_invariant = false;
  std::vector<std::string> kernel_sets{""};
  double seconds = 0.3;
  int64_t samples = 12;
  bool json = false;

  AttentionShape preset(const std::string& name) const {
    const std::vector<AttentionShape> known = presets(cached);
    AttentionShape shape = *std::ranges::find(known, name, &AttentionShape::name);
    if (heads != 0) shape.heads = heads;
    if (kv_heads != 0) shape.kv_heads = kv_heads;
    if (size != 0) shape.size = size;
    shape.window = window;
    shape.type = find_type(type)->type;
    shape.query_type = shape.type == Type::q8_0 ? Type::f16 : shape.type;
    if (!query_type.empty()) shape.query_type = find_type(query_type)->type;
    shape.page_tokens = page_tokens;
    shape.table_width = table_width;
    shape.settled = settled;
    shape.batch_invariant = batch_invariant;
    return shape;
  }

  std::vector<AttentionShape> shapes(const DeviceInfo& info) const {
    constexpr int64_t host_tokens = 1024;  // the presets' own take a CPU many seconds each
    std::vector<AttentionShape> list;
    for (const std::string& name : names) {
      AttentionShape shape = preset(name);
      if (!cached && info.host_memory) shape.keys = host_tokens;
      for (const int64_t count : sequences) {
        for (const int64_t length : keys) {
          for (const int64_t new_tokens : queries) {
            AttentionShape& added = list.emplace_back(shape);
            if (count != 0) added.sequences = count;
            if (length != 0) added.keys = length;
            added.queries = new_tokens != 0 ? new_tokens : cached ? 1 : added.keys;
          }
        }
      }
    }
    return list;
  }
};

struct Measurement {
  AttentionShape shape;
  const DeviceInfo* device;
  Plan plan;
  double seconds;  // of one call
  double limit;    // 0 if the device has none
  conformance::Verdict verdict;
};

Measurement measure(const Settings& settings, const AttentionShape& shape, AttentionWorkload& workload,
                    Device& device, const std::optional<Limits>& limits) {
  const std::vector<Operation>& calls = workload.calls();
  const Plan plan = device.plan(calls.front());
  const Handle workspace = device.allocate(std::max<size_t>(plan.workspace_bytes, 1));
  const Handle stream = device.create_stream();
  const Replay replay = device.record(calls, {stream.get(), workspace.get(), plan.workspace_bytes});
  workload.spoil_output();
  const TimedRun run = [&] {
    const Stopwatch watch;
    replay();
    device.synchronize(stream.get());
    return watch.seconds() / static_cast<double>(calls.size());
  };
  const double seconds = time_in_turns({&run, 1}, settings.seconds, "timing " + shape.name).front().median;
  double limit = limits ? shape.key_bytes() / limits->read_bytes_per_second : 0;
  // A CPU's measured rate is that of 8-bit integers, which attention does not use.
  if (limits && !device.info().host_memory)
    limit = std::max(limit, shape.operations() / limits->operations_per_second);
  if (device.info().host_memory && shape.queries > 1) limit = 0;
  return {shape, &device.info(), plan, seconds, limit, workload.check(settings.samples)};
}

Json to_json(const Measurement& result) {
  const AttentionShape& shape = result.shape;
  Json entry;
  entry["shape"] = shape.name;
  entry["sequences"] = shape.sequences;
  entry["heads"] = shape.heads;
  entry["kv_heads"] = shape.kv_heads;
  entry["queries"] = shape.queries;
  entry["keys"] = shape.keys;
  entry["size"] = shape.size;
  entry["causal"] = shape.causal;
  entry["window"] = shape.window;
  entry["page_tokens"] = shape.page_tokens;
  entry["table_width"] = shape.table_width;
  entry["settled"] = shape.settled;
  entry["type"] = to_text(shape.type);
  entry["query_type"] = to_text(shape.query_type);
  entry["batch_invariant"] = shape.batch_invariant;
  entry["us_per_call"] = result.seconds * 1e6;
  entry["tflops"] = shape.operations() / result.seconds / 1e12;
  entry["key_gb_per_second"] = shape.key_bytes() / result.seconds / 1e9;
  entry["share_of_limit"] = result.limit != 0 ? Json(result.limit / result.seconds) : Json();
  entry["workspace_bytes"] = result.plan.workspace_bytes;
  entry["passed"] = result.verdict.passed;
  entry["error"] = result.verdict.error;
  entry["error_bound"] = result.verdict.bound;
  entry["device"] = result.device->name;
  entry["hardware"] = result.device->description;
  entry["threads"] = result.device->threads;
  entry["kernels"] = result.device->kernel_set;
  entry["kernel"] = result.plan.kernel;
  return entry;
}

void print_results(const Settings& settings, const std::vector<Measurement>& results) {
  if (settings.json) {
    Json list = Json::array();
    for (const Measurement& result : results) list.push_back(to_json(result));
    return print_json(list);
  }
  Table table("lrrrrlrrrrrrl");
  table.add({"shape", "heads", "sequences", "queries", "keys", "kernel", "µs", "TFLOP/s", "keys GB/s",
             "of limit", "workspace", "error", "check"});
  for (const Measurement& result : results) {
    const AttentionShape& shape = result.shape;
    table.add({shape.name, join_text(shape.heads, "/", shape.kv_heads, " x ", shape.size),
               to_text(shape.sequences), to_text(shape.queries), to_text(shape.keys),
               result.device->kernel_set + " " + result.plan.kernel, number_text(result.seconds * 1e6),
               number_text(shape.operations() / result.seconds / 1e12),
               number_text(shape.key_bytes() / result.seconds / 1e9),
               result.limit != 0 ? share_text(result.limit / result.seconds) : "-",
               bytes_text(static_cast<double>(result.plan.workspace_bytes)), error_text(result.verdict.error),
               result.verdict.passed ? "ok" : "FAILED"});
  }
  print_line();
  table.print();
}

int bench(const Settings& settings) {
  std::vector<std::unique_ptr<Device>> devices;  // one a kernel set; all use the first one's memory
  devices.reserve(settings.kernel_sets.size());
  for (const std::string& name : settings.kernel_sets) devices.push_back(settings.device.open(name));
  Device& first = *devices.front();
  const std::vector<AttentionShape> shapes = settings.shapes(first.info());
  const std::optional<Limits> limits = measure_limits(first);
  if (!settings.json) print_field("device", device_text(first.info()));
  if (!settings.json && limits) print_field("limits", limits_text(*limits));
  std::vector<Measurement> results;
  try {
    for (const AttentionShape& shape : shapes) {
      show_progress("making the data");
      AttentionWorkload workload(first, shape);
      for (const auto& device : devices)
        results.push_back(measure(settings, shape, workload, *device, limits));
    }
  } catch (const std::exception&) {
    if (!results.empty()) print_results(settings, results);
    throw;
  }
  print_results(settings, results);
  const auto wrong =
      std::ranges::find(results, false, [](const Measurement& result) { return result.verdict.passed; });
  if (wrong == results.end()) return succeeded;
  print_error(join_text("wrong output of ", wrong->shape.name, ": ", wrong->verdict.detail));
  return failed;
}

Command command(bool cached) {
  const auto settings = std::make_shared<Settings>();
  settings->cached = cached;
  for (const AttentionShape& shape : presets(cached)) settings->names.push_back(shape.name);
  const std::string names = joined(settings->names);
  std::vector<Option> options{{"--shape", "NAME,...",
                               "Of " + names + (cached ? " (default: the first)" : " (default: all)"),
                               &settings->names, 0, 0, settings->names}};
  if (cached) {
    settings->names.resize(1);
    settings->sequences = {1, 32};
    options.insert(
        options.end(),
        {{"--sequences", "N,...", "Sequences in a call (default: 1,32)", &settings->sequences, 1,
          most_tokens},
         {"--depth", "N,...", "Keys of each sequence (default: 8192)", &settings->keys, 1, most_tokens},
         {"--queries", "N,...", "Queries of each sequence (default: 1)", &settings->queries, 1, most_tokens},
         {"--window", "N", "Keys that a query sees (default: all)", &settings->window, 0, most_tokens},
         {"--page-tokens", "N", "Keep the cache in scattered pages of N tokens (default: no pages)",
          &settings->page_tokens, 0, most_tokens},
         {"--table-width", "N", "Pages in a row of the page table (default: as the depth needs)",
          &settings->table_width, 0, most_tokens},
         {"--settled", "", "Let a call read older keys while the one before it runs", &settings->settled}});
  } else {
    options.insert(options.end(),
                   {{"--sequences", "N,...", "The batch size, in place of the shape's", &settings->sequences,
                     1, most_tokens},
                    {"--tokens", "N,...", "The length (default: the shape's on a GPU, 1024 on a CPU)",
                     &settings->keys, 1, most_tokens}});
  }
  const std::vector<std::string> types{"f16", "bf16", "f32"};
  std::vector<std::string> key_types = types;
  if (cached) key_types.emplace_back("q8_0");
  options.insert(
      options.end(),
      {{"--heads", "N", "Query heads, in place of the shape's", &settings->heads, 1, 4096},
       {"--kv-heads", "N", "Key heads, in place of the shape's", &settings->kv_heads, 1, 4096},
       {"--size", "N", "The head size, in place of the shape's", &settings->size, 1, max_head_size},
       {"--type", "T", "Of keys and values: " + joined(key_types) + " (default: f16)", &settings->type, 0, 0,
        key_types},
       {"--query-type", "T", "Of queries and results (default: the same, or f16)", &settings->query_type, 0,
        0, types},
       {"--batch-invariant", "", "Give a token the same bits in any batch", &settings->batch_invariant},
       {"--kernels", "NAME,...", "Kernel sets to time (see `gatefuse devices`)", &settings->kernel_sets},
       {"--seconds", "S", "Time spent on each measurement (default: 0.3)", &settings->seconds, 0, 3600},
       {"--samples", "N", "Output rows checked against the reference (default: 12)", &settings->samples, 1,
        4096},
       {"--json", "", "Print JSON", &settings->json}});
  settings->device.declare(options);
  return {
      cached ? "cached_attention" : "attention",
      cached ? "Time attention over a cache, and check its output" : "Time attention, and check its output",
      options, [settings] { return bench(*settings); }};
}

}  // namespace

Command bench_attention_command() { return command(false); }
Command bench_cached_attention_command() { return command(true); }

}  // namespace gatefuse::cli
