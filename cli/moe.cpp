// gatefuse moe: one layer, without its norm and residual.
#include <algorithm>
#include <filesystem>

#include "base/output_file.h"
#include "chain/audit.h"
#include "chain/chain_choice.h"
#include "chain/time_limit.h"
#include "layer_text.h"
#include "npy.h"
#include "progress.h"
#include "subcommands.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::cli {
namespace {

struct Settings {
  std::optional<std::string> path;
  int64_t layer = -1;  // the first that has experts
  int64_t tokens = 8;
  std::optional<std::string> input;
  std::optional<std::string> output;
  DeviceChoice device;
  std::string kernel_set;
  ArithmeticChoice arithmetic;
};

struct Input {
  HostTensor rows;
  std::vector<int64_t> shape;  // which the output takes too
};

Chain open_layer(const Settings& settings) {
  if (!settings.path && settings.layer > 0) {
    fail(Status::invalid_argument, "--layer ", settings.layer,
         " needs a FILE: the built-in model has one layer");
  }
  const auto layer = settings.layer < 0 ? std::nullopt : std::optional(static_cast<int>(settings.layer));
  Chain chain = settings.path ? load_chain(*settings.path, layer, 1) : make_chain(shapes().front(), 1);
  chain.blocks.front() = {chain.blocks.front().weights};
  return chain;
}

Input read_input(const std::string& path, int64_t hidden) {
  const MappedFile file(path);
  NpyArray array;
  try {
    array = parse_npy(file.bytes());
  } catch (const Error& error) {
    fail(error.status(), path, ": ", error.what());
  }
  check_source(file.bytes().data());
  if (array.shape.back() != hidden) {
    fail(Status::invalid_argument, path, ": expected a last axis of ", hidden,
         ", the layer's hidden size, got the shape ", shape_text(array.shape));
  }
  const HostTensor rows(Type::f32, {std::ssize(array.values) / hidden, hidden});
  std::ranges::copy(array.values, rows.data<float>());
  return {rows, array.shape};
}

void protect_model(const Chain& chain, const std::string& output) {
  if (!chain.file) return;
  for (const gguf::File::Part& part : chain.file->parts()) {
    std::error_code absent;
    if (std::filesystem::equivalent(part.path, output, absent)) {
      fail(Status::invalid_argument, "--output: ", output, " is the model itself; give another path");
    }
  }
}

// One character for each run of experts, as tall as its busiest.
std::string load_bars(const std::vector<int64_t>& loads) {
  constexpr std::array bars{"·", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr size_t width = 64;
  const size_t step = (loads.size() + width - 1) / width;
  const int64_t most = std::ranges::max(loads);
  std::string text;
  for (size_t first = 0; first < loads.size(); first += step) {
    const int64_t load =
        std::ranges::max(std::span(loads).subspan(first, std::min(step, loads.size() - first)));
    text += bars[(load * 8 + most - 1) / most];
  }
  return text;
}

void print_load(const std::vector<int64_t>& loads) {
  const auto busiest = std::ranges::max_element(loads);
  print_field("load", join_text(std::ssize(loads) - std::ranges::count(loads, 0), " of ", loads.size(),
                                " experts in use; the busiest, ", busiest - loads.begin(), ", has ",
                                count_text(*busiest, "token")));
  print_field("", load_bars(loads));
}

// Throws if the output is wrong.
void check_output(const Chain& chain, const Input& input, const Trace& trace, std::vector<SampledRow> samples,
                  Arithmetic arithmetic) {
  int64_t spoiled = 0;
  for (int64_t token = 0; token < input.rows.view().rows(); ++token) {
    if (!all_finite(input.rows.view().slice(0, token, 1))) {
      ++spoiled;
    } else if (!all_finite(trace.output.view().slice(0, token, 1))) {
      fail(Status::invalid_argument, "the output for token ", token,
           " is not finite: its input or the weights are out of range; scale --input down, or download the "
           "file again");
    }
  }
  if (spoiled != 0)
    print_warning(join_text("NaN or infinity in ", count_text(spoiled, "input row"), ", not checked"));
  std::erase_if(samples, [](const SampledRow& sample) { return !all_finite(sample.x.view()); });
  if (samples.empty()) return;
  const conformance::Verdict verdict = summarize(judge_samples(chain, samples, arithmetic));
  if (!verdict.passed)
    fail(Status::internal, "the output differs from the reference: ", verdict.detail,
         "; try another --kernels or --device, and report this with the output of `gatefuse check`");
  print_field("error", join_text(error_text(verdict.mean_error), " mean, ", error_text(verdict.error),
                                 " worst, ", error_text(verdict.bound), " allowed (",
                                 count_text(std::ssize(samples), "token"), " against float64)"));
}

void print_time(Device& device, ChainRun& run, const Chain& chain, const Trace& trace) {
  const TimedRun once = [&] { return run.time_once(); };
  const double seconds = time_in_turns({&once, 1}, 0.3, "timing").front().median;
  print_field("time", join_text(duration_text(seconds), ", on the kernel ", run.kernel()));
  const std::optional<Limits> limits = measure_limits(device);
  if (!limits) return;
  const TimeLimit limit = time_limit(chain, trace, *limits);
  const double bytes = trace.bytes_read(chain);
  print_field("limit", join_text(duration_text(limit.seconds()), ", bound by ", limit.cause(),
                                 ": this run reaches ", share_text(limit.seconds() / seconds), " of it"));
  print_field("", join_text("the layer reads ", bytes_text(bytes), "; this device ", limits_text(*limits)));
  if (bytes < 2 * static_cast<double>(device.info().cache_bytes)) {
    print_field("", "the cache holds much of that; `gatefuse bench moe` times weights that come from memory");
  }
}

HostTensor run_layer(Device& device, const Chain& chain, const Input& input, Arithmetic arithmetic) {
  constexpr int64_t checked_tokens = 16;
  const std::vector<weights::PlacedBlock> placed = chain.place(device);
  ChainRun run(device, placed, input.rows, arithmetic);
  std::vector<SampledRow> samples = spread_samples(1, input.rows.view().rows(), checked_tokens);
  show_progress("running the layer");
  const Trace trace = run.trace(samples);
  chain.check_file();
  print_line();
  print_load(trace.loads.front());
  check_output(chain, input, trace, samples, arithmetic);
  print_time(device, run, chain, trace);
  chain.check_file();
  return trace.output;
}

int moe(const Settings& settings) {
  const std::unique_ptr<Device> device = settings.device.open(settings.kernel_set);
  const Chain chain = open_layer(settings);
  const int64_t hidden = chain.hidden_size();
  const Input input = settings.input ? read_input(*settings.input, hidden)
                                     : Input{make_input(settings.tokens, hidden), {settings.tokens, hidden}};
  std::optional<OutputFile> output;
  if (settings.output) {
    protect_model(chain, *settings.output);
    if (output.emplace(*settings.output).is_standard_output()) print_to_standard_error();
  }

  const int64_t tokens = input.rows.view().rows();
  print_field("layer", settings.path ? join_text(chain.first_layer, " of ", chain.name)
                                     : "built in: random weights in the shape of " + chain.name);
  print_layers(chain.weights());
  print_field("device", join_text(device_text(device->info()), ", ", device->info().kernel_set, " kernels, ",
                                  settings.arithmetic.text()));
  print_field("input", settings.input ? count_text(tokens, "token") + " from " + *settings.input
                                      : count_text(tokens, "random token"));
  const HostTensor result =
      tokens == 0 ? input.rows : run_layer(*device, chain, input, settings.arithmetic.arithmetic());
  if (output) {
    const std::string header = npy_header(input.shape);
    output->write(header.data(), header.size());
    output->write(result.data(), result.bytes());
    output->commit();
    print_field("output", join_text(settings.output.value(), ", float32 ", shape_text(input.shape)));
  }
  return succeeded;
}

}  // namespace

Command moe_command() {
  const auto settings = std::make_shared<Settings>();
  std::vector<Option> options{
      {"FILE", "FILE", "A GGUF file (default: a built-in layer of Qwen3-30B-A3B's shape)", &settings->path},
      {"--layer", "N", "The layer (default: the first that has experts)", &settings->layer, 0, INT32_MAX},
      {"--tokens", "N", "Random tokens to run (default: 8)", &settings->tokens, 1, max_tokens},
      {.name = "--input",
       .value = "X.npy",
       .help = "Floats of the shape [H], [T, H] or [B, T, H], in place of random tokens",
       .target = &settings->input,
       .excludes = "--tokens"},
      {"--output", "Y.npy", "Where to save the result, as float32 in the input's shape", &settings->output}};
  settings->device.declare(options);
  options.push_back({"--kernels", "NAME", "The kernel set (see `gatefuse devices`)", &settings->kernel_set});
  settings->arithmetic.declare(options);
  return {"moe", "Run one MoE layer, and check and time it", options, [settings] { return moe(*settings); }};
}

}  // namespace gatefuse::cli
