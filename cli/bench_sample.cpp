// gatefuse bench sample.
#include <algorithm>

#include "conformance/cases/sample_judge.h"
#include "device_choice.h"
#include "json.h"
#include "ops/sample_rules.h"
#include "subcommands.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::cli {
namespace {

constexpr int calls = 16;  // in a replay, each with other random numbers
constexpr int64_t checked_rows = 2;

struct Options {
  DeviceChoice device;
  std::string kernel_set;
  std::vector<int64_t> rows{1, 32};
  int64_t vocabulary = 151936;
  double deviation = 2;
  double seconds = 0.1;
  bool json = false;
};

struct Setting {
  const char* name;
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  bool tables = false;
  bool reports = false;
};

constexpr Setting settings[] = {
    {"greedy", 0},
    {"temperature"},
    {"min-p 0.05", 1, 0, 1, 0.05F},
    {"top-p 0.95", 1, 0, 0.95F},
    {"top-p 0.1", 1, 0, 0.1F},
    {"top-k 40, top-p 0.95", 1, 40, 0.95F},
    {"top-k 20000, top-p 0.95", 1, 20000, 0.95F},
    {"greedy, tables", 0, 0, 1, 0, true},
    {"greedy, 20 likeliest", 0, 0, 1, 0, false, true},
    {"top-p 0.95, tables, 20 likeliest", 1, 0, 0.95F, 0, true, true},
};

// The arguments that all settings share, on the host and on the device.
class SampleRun {
 public:
  SampleRun(Device& device, const Options& options, int64_t rows)
      : device_(device), rows_(rows), stream_(device.create_stream()) {
    synthetic::Random random(1);
    const int64_t size = options.vocabulary;
    place(&Sample::logits,
          synthetic::gaussian(Type::f32, {rows, size}, random, static_cast<float>(options.deviation)));
    fill<int32_t>(&Sample::tokens, Type::i32, {rows}, [] { return 0; });
    fill<int64_t>(&Sample::seeds, Type::i64, {rows}, [&] { return random.bits(); });
    fill<int32_t>(&Sample::positions, Type::i32, {calls, rows}, [&] { return random.below(4096); });
    fill<float>(&Sample::bias, Type::f32, {rows, size}, [&] { return random.below(1000) == 0; });
    fill<uint32_t>(&Sample::mask, Type::i32, {rows, divide_up(size, 32)}, [&] { return random.bits() | 1; });
    fill<int32_t>(&Sample::counts, Type::i32, {rows, size}, [&] { return random.below(100) == 0 ? 3 : 0; });
    fill<float>(&Sample::penalties, Type::f32, {rows, 3}, [] { return 1.1; });
  }

  // Whether the first rows get the reference's tokens.
  bool prepare(const Setting& setting) {
    fill<float>(&Sample::temperatures, Type::f32, {rows_}, [&] { return setting.temperature; });
    fill<int32_t>(&Sample::top_k, Type::i32, {rows_}, [&] { return setting.top_k; });
    fill<float>(&Sample::top_p, Type::f32, {rows_}, [&] { return setting.top_p; });
    fill<float>(&Sample::min_p, Type::f32, {rows_}, [&] { return setting.min_p; });
    for (Tensor Sample::*table : {&Sample::bias_rows, &Sample::mask_rows, &Sample::count_rows})
      fill<int32_t>(table, Type::i32, {rows_},
                    [&, row = 0]() mutable { return setting.tables ? row++ : -1; });
    placed_.log_probabilities = placed_.top_tokens = placed_.top_log_probabilities = {};
    if (setting.reports) {
      const int64_t top = std::min<int64_t>(20, host_.logits.columns());
      place(&Sample::log_probabilities, HostTensor(Type::f32, {rows_}));
      place(&Sample::top_tokens, HostTensor(Type::i32, {rows_, top}));
      place(&Sample::top_log_probabilities, HostTensor(Type::f32, {rows_, top}));
    }
    std::vector<Operation> operations;
    operations.reserve(calls);
    for (int turn = 0; turn < calls; ++turn) operations.emplace_back(at_turn(placed_, turn));
    const size_t bytes = device_.plan(operations.front()).workspace_bytes;
    replay_ = {};
    workspace_ = device_.allocate(bytes);
    const Execution execution{stream_.get(), workspace_.get(), bytes};
    replay_ = device_.record(operations, execution);

    const int64_t checked = std::min(rows_, checked_rows);
    device_.download(host_.counts.data, placed_.counts.data, checked * host_.counts.row_bytes(),
                     stream_.get());
    device_.run(operations.front(), execution);
    int32_t tokens[checked_rows];
    device_.download(tokens, placed_.tokens.data, checked * sizeof(int32_t), stream_.get());
    for (int64_t row = 0; row < checked; ++row) {
      if (!conformance::may_draw(at_turn(host_, 0), row, tokens[row])) return false;
    }
    return true;
  }

  double time_once() const {
    const Stopwatch watch;
    replay_();
    device_.synchronize(stream_.get());
    return watch.seconds() / calls;
  }

 private:
  static Sample at_turn(Sample call, int turn) {
    call.positions = call.positions.select(0, turn);
    return call;
  }

  void place(Tensor Sample::*argument, const HostTensor& content) {
    host_.*argument = placed_.*argument = contents_.emplace_back(content).view();
    (placed_.*argument).data = memory_.emplace_back(device_.allocate(content.bytes())).get();
    device_.upload((placed_.*argument).data, content.data(), content.bytes(), stream_.get());
  }

  template <class Value, class Make>
  void fill(Tensor Sample::*argument, Type type, std::initializer_list<int64_t> shape, Make make) {
    const HostTensor content(type, shape);
    for (Value& value : std::span(content.data<Value>(), content.bytes() / sizeof(Value)))
      value = static_cast<Value>(make());
    place(argument, content);
  }

  Device& device_;
  int64_t rows_;
  Handle stream_;
  std::vector<HostTensor> contents_;
  std::vector<Handle> memory_;
  Handle workspace_;
  Sample host_;
  Sample placed_;
  Replay replay_;
};

int bench_sample(const Options& options) {
  const std::unique_ptr<Device> device = options.device.open(options.kernel_set);
  const DeviceInfo& info = device->info();
  Json list = Json::array();
  Table table("rlrl");
  table.add({"rows", "setting", "µs a call", "check"});
  bool all_passed = true;
  for (const int64_t rows : options.rows) {
    SampleRun run(*device, options, rows);
    for (const Setting& setting : settings) {
      const bool passed = run.prepare(setting);
      all_passed = all_passed && passed;
      const TimedRun timed = [&] { return run.time_once(); };
      const Timing timing =
          time_in_turns({&timed, 1}, options.seconds, "timing " + count_text(rows, "row")).front();
      table.add({to_text(rows), setting.name, number_text(timing.median * 1e6), passed ? "ok" : "FAILED"});
      list.push_back({{"operator", Sample::name},
                      {"rows", rows},
                      {"vocabulary", options.vocabulary},
                      {"deviation", options.deviation},
                      {"setting", setting.name},
                      {"us_per_call", timing.median * 1e6},
                      {"fastest_us", timing.fastest * 1e6},
                      {"runs", timing.runs},
                      {"passed", passed},
                      {"device", info.name},
                      {"hardware", info.description},
                      {"threads", info.threads},
                      {"kernels", info.kernel_set}});
    }
  }
  if (options.json) {
    print_json(list);
  } else {
    print_field("operator",
                join_text("sample from ", options.vocabulary, " logits of deviation ", options.deviation));
    print_field("device", join_text(device_text(info), ", ", info.kernel_set, " kernels"));
    print_line();
    table.print();
  }
  if (all_passed) return succeeded;
  print_error("wrong output: a token is not the reference's");
  return failed;
}

}  // namespace

Command bench_sample_command() {
  const auto chosen = std::make_shared<Options>();
  std::vector<Option> options;
  chosen->device.declare(options);
  options.insert(
      options.end(),
      {{"--kernels", "NAME", "The kernel set (see `gatefuse devices`)", &chosen->kernel_set},
       {"--rows", "N,...", "The numbers of rows to time (default: 1,32)", &chosen->rows, 1, 1024},
       {"--vocabulary", "N", "The logits in a row (default: 151936)", &chosen->vocabulary, 1,
        sampling::largest_vocabulary},
       {"--deviation", "D", "The logits' standard deviation (default: 2)", &chosen->deviation, 0, 1000},
       {"--seconds", "S", "Time spent on each measurement (default: 0.1)", &chosen->seconds, 0, 3600},
       {"--json", "", "Print JSON", &chosen->json}});
  return {Sample::name, "Time the drawing of tokens from logits", options,
          [chosen] { return bench_sample(*chosen); }};
}

}  // namespace gatefuse::cli
